"""Times whole runs of vLLM on a GPU, with its default attention backend and with CUTE.

A model's two engines take turns. Of all pairs of neighbouring runs, the median one counts.
"""

import argparse
import sys
import traceback
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path

from . import report
from .loads import LOADS
from .models import MODELS
from .turns import Pair, take_turns
from .worker import Worker

BACKENDS = {"default": None, "CUTE": "CUTE"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engines", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--repeats", type=int, default=3, help="the fewest turns of a case")
    parser.add_argument(
        "--seconds", type=float, default=3, help="a case has more turns until it has taken so long"
    )
    parser.add_argument(
        "--at-once", type=int, default=1, help="models to start together; each takes up to 25 GB"
    )
    parser.add_argument(
        "--inductor", action="store_true", help="compile as vLLM does by default; else only graphs"
    )
    parser.add_argument("--profile", action="store_true", help="also list the longest kernels")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/engines.csv"))
    return parser


def time_case(case: str, load: str, pair: list[Worker], options: argparse.Namespace) -> report.Row:
    def turn() -> Pair:
        return Pair(*(worker.measure("whole_run", LOADS[load]) for worker in pair))

    median = take_turns(turn, fewest=options.repeats, seconds=options.seconds)
    seconds, firsts, gaps = zip(*median, strict=True)
    return report.Row(case, *seconds, *(1e3 * x for x in (*firsts, *gaps)))


def time_models(names: list[str], options: argparse.Namespace, rows: list[report.Row]) -> bool:
    """Adds to `rows`, and returns whether all of these models ran."""

    def wait(name: str) -> None:
        for worker in pairs[name]:
            worker.wait()

    def time(name: str) -> None:
        for load in options.loads:
            rows.append(time_case(f"{name}/{load}", load, pairs[name], options))
            report.write_csv(rows, options.out)

    def profile(name: str) -> None:
        for load, (side, worker) in product(options.loads, zip(BACKENDS, pairs[name], strict=True)):
            print(f"{name}/{load}, {side}:\n{worker.measure('profile', LOADS[load])}")

    with ExitStack() as stack:
        pairs = {
            name: [
                stack.enter_context(closing(Worker(MODELS[name], backend, options.inductor)))
                for backend in BACKENDS.values()
            ]
            for name in names
        }
        # No engine is timed while another starts, or once it has been profiled.
        for step in (wait, time, profile) if options.profile else (wait, time):
            for name in list(pairs):
                try:
                    step(name)
                except Exception:
                    print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)
                    del pairs[name]
    return len(pairs) == len(names)


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if min(options.repeats, options.at_once) < 1:
        parser.error("--repeats and --at-once must be at least 1")
    names, rows = list(dict.fromkeys(options.models)), list[report.Row]()
    groups = (names[i : i + options.at_once] for i in range(0, len(names), options.at_once))
    complete = [time_models(group, options, rows) for group in groups]
    if rows:
        print(report.table(rows))
    return 0 if all(complete) else 1


if __name__ == "__main__":
    sys.exit(main())
