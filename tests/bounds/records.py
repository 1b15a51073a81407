"""The last recorded bounds. With them, tests need no peer, and the docs no simulation."""

import csv
import re
from pathlib import Path

from ptxsim.rates import Cycles

from .cases import BLACKWELL, HOPPER
from .problem import Bound

OURS = "ours"
DOCS = Path(__file__).parents[2] / "docs"
_FILE = Path(__file__).with_name("recorded.csv")

Bounds = dict[str, dict[str, Bound]]  # by case, and then by library


def read_bounds() -> Bounds:
    bounds: Bounds = {}
    with _FILE.open(newline="") as file:
        for row in csv.DictReader(file):
            units = Cycles(*(float(row[unit]) for unit in Cycles._fields))
            pairs = (term.split("=") for term in row["terms"].split(";") if term)
            terms = {name: float(time) for name, time in pairs}
            bounds.setdefault(row["case"], {})[row["library"]] = Bound(units, terms)
    return bounds


def write_bounds(bounds: Bounds) -> None:
    with _FILE.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["case", "library", *Cycles._fields, "terms"])
        for name in BLACKWELL | HOPPER:
            for library, (units, terms) in bounds.get(name, {}).items():
                text = ";".join(f"{term}={time:.1f}" for term, time in terms.items())
                writer.writerow([name, library, *(round(time, 2) for time in units), text])


def measured_microseconds(name: str) -> float:
    """Our time on an H100, from the published table that has this benchmark case."""
    page = (DOCS / "results.md").read_text()
    (time,) = re.findall(rf"^\| {re.escape(name)} \| ([\d.]+) \|", page, re.MULTILINE)
    return float(time)
