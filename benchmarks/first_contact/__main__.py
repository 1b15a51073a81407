"""Checks the kernels on this GPU, times them beside the installed peers, and tries other tunings.

It writes one report to attach to a bug. A step that fails, crashes or hangs stops only itself.
"""

# This process imports neither PyTorch nor the library, so that nothing they do can lose the report.

import argparse
import signal
import sys
from pathlib import Path

from .steps import DEADLINE, Step, python, run_all

_MINUTES, _FULL_MINUTES = 10, 30
_JOBS = 12
_GPU_FIELDS = "name,compute_cap,driver_version,memory.total,memory.used,power.limit,clocks.max.sm"


def steps(full: bool, jobs: int) -> list[Step]:
    """The shares leave a hung step little of the others' time. Unused time goes to later steps."""
    selftest = "selftest", "--timeout=20", *([] if full else ["--quick"])
    tuning = {
        "forward": ("torch-bindings", "tune_forward", 12),
        "backward": ("torch-bindings", "tune_backward", 11),
        "indexer": ("triton-paged-metadata", "tune", 6),
    }
    return [
        Step("GPU", ["nvidia-smi", f"--query-gpu={_GPU_FIELDS}", "--format=csv"], share=4),
        Step("selftest", python("cute_attention", *selftest), share=180 if full else 42),
        Step("benchmark", python(f"{__package__}.benchmark", DEADLINE, str(jobs)), share=34),
        *(
            Step(f"tuning, {name}", python(f"packages.{package}.benchmarks.{script}"), share)
            for name, (package, script, share) in tuning.items()
        ),
    ]


def _minutes(text: str) -> float:
    if not 0 < (minutes := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text}")
    return minutes


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument(
        "--minutes",
        type=_minutes,
        help=f"for all the steps together; default {_MINUTES}, or {_FULL_MINUTES} with --full",
    )
    parser.add_argument(
        "--full", action="store_true", help="run selftest with every dtype and pair of head dims"
    )
    parser.add_argument(
        "--jobs",
        type=int,
        choices=range(2, _JOBS + 1),
        default=_JOBS,
        metavar="N",
        help="the benchmark's processes that work at once: from 2 to the default, %(default)s",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("first-contact.md"), help="default: %(default)s"
    )
    options = parser.parse_args(arguments)
    try:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text("")
    except OSError as error:
        parser.error(f"--out cannot be written: {error}")

    # A scheduler's time limit, or a lost terminal, ends the run as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    minutes = options.minutes or (_FULL_MINUTES if options.full else _MINUTES)
    records = run_all(steps(options.full, options.jobs), 60 * minutes, options.out)
    print()
    for record in records:
        print(f"{record.name:20}{record.outcome}")
    print(f"\nPlease attach {options.out.resolve()} to a bug report, whatever it says.")
    return 0 if all(record.outcome == "ok" for record in records) else 1


if __name__ == "__main__":
    sys.exit(main())
