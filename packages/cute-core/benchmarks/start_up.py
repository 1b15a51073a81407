"""Seconds for a new process to import cute-core and load a small kernel. Needs no GPU."""

import os
import subprocess
import sys
import tempfile

SCRIPT = """
import sys, time
sys.modules["torch"] = None  # tvm-ffi would import it, which is not what is measured here
start = time.perf_counter()
from cute_core import cache
from support.fill import Fill
cache.load(Fill("sm_90a"))
print(f"{time.perf_counter() - start:.2f}")
"""


def main() -> None:
    print("| Kernel cache | Seconds |\n|---|---:|")
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"CUTE_KERNEL_CACHE": folder, "CUTE_KERNEL_COMPILE": "auto"}
        for state in ("cold", "warm"):
            seconds = subprocess.check_output(
                [sys.executable, "-c", SCRIPT], env=environment, text=True
            )
            print(f"| {state} | {seconds.strip()} |")


if __name__ == "__main__":
    main()
