"""Prints lower bounds on the time of our kernels and the peers': `nox -s bounds`."""

import argparse
import tempfile
from pathlib import Path

from ptxsim.rates import Cycles

from .cases import BLACKWELL, HOPPER
from .estimates import estimated_peers
from .ours import our_bound
from .records import DOCS, OURS, Bounds, read_bounds, write_bounds
from .tables import tables, with_tables


def _peers(names: list[str]) -> Bounds:
    from peer_bounds import simulated_peers  # of tests/calibration

    with tempfile.TemporaryDirectory() as folder:
        return simulated_peers(names, Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(prog="nox -s bounds --", description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""], help="of the cases' names")
    parser.add_argument("--ours", action="store_true", help="take the peers' bounds as recorded")
    parser.add_argument("--record", action="store_true", help="update the record and the docs")
    options = parser.parse_args()
    cases = BLACKWELL | HOPPER
    for prefix in options.prefixes:
        if not any(name.startswith(prefix) for name in cases):
            parser.error(f"no case starts with {prefix!r}; there are {', '.join(cases)}")
    names = [name for name in cases if name.startswith(tuple(options.prefixes))]
    on_blackwell, recorded = [name for name in names if name in BLACKWELL], read_bounds()
    new = [x for x in on_blackwell if x not in recorded and not estimated_peers(BLACKWELL[x].whole)]
    if options.ours and new:
        parser.error(f"--ours: no peer's bound is recorded for {', '.join(new)}")
    peers = recorded if options.ours else _peers(on_blackwell)

    print(f"{'Busy time at nominal rates, µs':52}", *(f"{unit:>8}" for unit in Cycles._fields))
    bounds: Bounds = {}
    for name in names:
        bounds[name] = {OURS: our_bound(name)}
        if name in BLACKWELL:
            bounds[name] |= {x: bound for x, bound in peers.get(name, {}).items() if x != OURS}
            bounds[name] |= estimated_peers(BLACKWELL[name].whole)
        for library, bound in bounds[name].items():
            times = (f"{time:8.1f}" for time in bound.units)
            print(f"{name:26}{'B200' if name in BLACKWELL else 'H100':6}{library:20}", *times)
    for table in tables(bounds).values():
        if table.count("\n") > 1:  # it has a row
            print(f"\n{table}")
    print("\nThese are lower bounds from the simulator, not speeds. See docs/bounds.md.")
    if options.record:
        write_bounds(recorded | bounds)
        page = DOCS / "bounds.md"
        page.write_text(with_tables(page.read_text(), read_bounds()))


if __name__ == "__main__":
    main()
