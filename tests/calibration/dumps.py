"""Keeps the PTX and IR of kernels that a script compiles without a GPU."""

import os
import shutil
import tempfile
import warnings
from pathlib import Path


def compile_all(cases, compile_one, arch, folder):
    """Leave `<case>.ptx` and `<case>.mlir` in `folder`. The DSL must not be imported yet."""
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as dumps:
        os.environ |= {
            "CUTE_DSL_ARCH": arch,
            "CUTE_DSL_KEEP": "ir,ptx",
            "CUTE_DSL_DUMP_DIR": dumps,
            "FLASH_ATTENTION_ARCH": arch.removesuffix("a"),
            "FLASH_ATTENTION_NUM_SMS": "4",
        }
        for case in cases:
            if not (folder / f"{case}.mlir").exists():
                compile_one(case)
                for suffix in ("ptx", "mlir"):
                    (dump,) = Path(dumps).glob(f"*.{suffix}")
                    shutil.move(dump, folder / f"{case}.{suffix}")
