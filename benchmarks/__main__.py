"""Times the library beside whichever peers are installed, after checking its output."""

import argparse
import sys
from pathlib import Path

import torch

from . import report
from .cases import CASES
from .timing import WrongResultError, measure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="of case names, such as prefill/; default all")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"), help="a folder")
    options = parser.parse_args()
    names = [name for name in CASES if name.startswith(tuple(options.prefixes) or "")]
    if not names:
        parser.error(f"no case starts with that; the cases are {', '.join(CASES)}")
    if not torch.cuda.is_available():
        print(f"No GPU was found: skipped all {len(names)} cases.")
        return

    machine = {
        "gpu": torch.cuda.get_device_name(),
        "torch": f"PyTorch {torch.__version__}",
        "cudnn": f"cuDNN {torch.backends.cudnn.version()}",
    }
    print(*machine.values(), sep=", ", end=f"\n\n{report.HEADER}\n")
    results = []
    for name in names:
        torch.manual_seed(0)
        case = CASES[name]()
        try:
            results.append(report.Result(name, case.flops, case.bytes, *measure(case)))
        except WrongResultError as error:
            sys.exit(f"{name} is wrong, so it was not timed: {error}")
        print(report.row(results[-1]), flush=True)
        report.write(results, machine, options.out)
    report.plot(results, machine["gpu"], options.out / "results.png")
    print(f"\n{report.summary(results)}\n\nThe table, JSON and plot are in {options.out}.")


main()
