"""Writes one whole run's figures into the README and the docs."""

import argparse
import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from . import report
from .cases import CASES
from .report import Result


class Family(NamedTuple):
    calls: str
    patterns: str  # a case belongs to the first family that it matches
    headline: bool = False  # the README shows these, and any other that loses


#: In the order of matching. The tables show the headlines first.
FAMILIES = (
    Family("Top-k between matrix products", "model/topk-*"),
    Family("Paged calls between matrix products", "model/*", headline=True),
    Family("Paged decode, and speculative steps", "decode* spec4/*", headline=True),
    Family("Paged decode, all in FP8", "fp8-all/*", headline=True),
    Family("Paged decode, a 16-bit query over an FP8 cache", "fp8-cache/*", headline=True),
    Family("Paged prefill", "prefill/*", headline=True),
    Family("Paged prefill chunks", "chunk/*", headline=True),
    Family("Mixed batches", "mixed/*", headline=True),
    Family("Sliding windows", "window/*", headline=True),
    Family("Latent decode", "mla/*", headline=True),
    Family("Sparse decode steps: logits, top-k and attention", "step/*", headline=True),
    Family("Sparse attention", "sparse*", headline=True),
    Family("Latent attention of DeepSeek-V4, GLM-5.3 and Mistral", "formats/*", headline=True),
    Family("Unpaged prefill", "unpaged/*", headline=True),
    Family("Training, unpaged", "train/*", headline=True),
    Family("Block masks", "mask/*", headline=True),
    Family("Training under block masks", "mask-train/*"),
    Family("32 layers' calls in one graph", "chain/*"),
    Family("Long latent decode, in FP8 and small pages too", "mla-long/* mla-fp8/* mla-pages/*"),
    Family("Batch invariance, beside ordinary calls", "invariant/* mla-invariant/*"),
    Family("Pages of one key", "page-1/*"),
    Family("Unpaged FP8 prefill", "fp8/* fp8-sharp/*"),
    Family("Variants, and head dim 512", "variant/* wide/*"),
    Family("The indexer's logits and schedule", "indexer/*"),
    Family("Top-k", "topk/*"),
    Family("Ten times the context or batch", "tenfold/*"),
    Family("Shapes that were not tuned for", "held-out-*"),
)
_README_HEAD = "| Calls | Most often the fastest peer | Speed | Range |\n|---|---|---:|---|"
_DOCS_HEAD = (
    "| Calls | Cases | Shapes | Ratio | Range | Most often the fastest peer |\n"
    "|---|---|---:|---:|---|---|"
)


class Figure(NamedTuple):
    family: Family
    ratios: list[float]
    peer: str

    @property
    def mean(self) -> float:
        return geometric_mean(self.ratios)

    @property
    def loses(self) -> bool:
        return round(self.mean, 2) < 1

    def cells(self) -> list[str]:
        """Its calls, its ratio and its range. A loss is bold."""
        mark = "**" * self.loses
        calls, mean = (f"{mark}{x}{mark}" for x in (self.family.calls, f"{self.mean:.2f}"))
        return [calls, mean, f"{min(self.ratios):.2f} to {max(self.ratios):.2f}"]


def family_of(case: str) -> Family | None:
    return next((x for x in FAMILIES if any(fnmatch(case, p) for p in x.patterns.split())), None)


def figures(results: Sequence[Result]) -> list[Figure]:
    """Raises unless every case ran and every family met a peer, as a gap could hide a loss."""
    ran = {x.case for x in results if not x.has_failed}
    if lacking := [name for name in CASES if name not in ran]:
        raise ValueError(f"{len(lacking)} cases failed or did not run, such as {lacking[0]}")
    found = []
    for family in sorted(FAMILIES, key=lambda x: not x.headline):
        own = [x for x in results if family_of(x.case) is family]
        if not (ratios := [x.ratio for x in own if x.ratio]):
            raise ValueError(f"no peer was timed in {family.patterns}")
        peers = Counter(x.best_peer for x in own if x.best_peer)
        found.append(Figure(family, ratios, f"`{peers.most_common(1)[0][0]}`"))
    return found


def _with_table(page: str, head: str, rows: list[list[str]]) -> str:
    """In place of the page's first table of calls."""
    table = "\n".join([head, *(f"| {' | '.join(row)} |" for row in rows)]) + "\n"
    page, count = re.subn(r"(?m)^\| Calls \|.*\n(\|.*\n)*", lambda _: table, page, count=1)
    if not count:
        raise ValueError("a page has no table that starts with a column of calls")
    return page


def _plot(shown: list[Figure], gpu: str, path: Path) -> None:
    from matplotlib.figure import Figure as Picture

    picture = Picture(figsize=(8, 1 + 0.28 * len(shown)), layout="constrained")
    axes = picture.subplots()
    for y, figure in enumerate(shown):
        axes.scatter(figure.ratios, [y] * len(figure.ratios), s=8, color="#bbbbbb")
        axes.scatter([figure.mean], [y], color="#bf616a" if figure.loses else "#1b7837")
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_yticks(range(len(shown)), [figure.family.calls for figure in shown])
    axes.invert_yaxis()
    axes.set(title=gpu, xlabel="speed relative to the fastest peer: each case, and their mean")
    picture.savefig(path, dpi=110)


def publish(folder: Path, engines: Path, root: Path) -> None:
    """`folder` has the benchmark's results, and `engines` is the CSV of `benchmarks.engines`."""
    machine, results = report.read(folder)
    shown = figures(list(results.values()))
    with engines.open(encoding="utf-8-sig") as file:
        speeds = [float(row["speed"]) for row in csv.DictReader(file)]
    whole = Figure(Family("Whole models in vLLM", "", headline=True), speeds, "vLLM's default")
    brief, full = [], []
    for figure in (whole, *shown):
        calls, mean, span = figure.cells()
        if figure.family.headline or figure.loses:
            brief.append([calls, figure.peer, mean, span])
        cases = ", ".join(f"`{x}`" for x in figure.family.patterns.split())
        full.append([calls, cases, str(len(figure.ratios)), mean, span, figure.peer])
    pages = {"README.md": (_README_HEAD, brief), "docs/performance.md": (_DOCS_HEAD, full)}
    texts = {x: _with_table((root / x).read_text("utf-8"), *table) for x, table in pages.items()}
    cases = "\n".join(
        [report.HEADER, *(report.row(replace(x, absent={})) for x in results.values())]
    )
    texts["docs/results.md"] = f"# Results\n\n{', '.join(machine.values())}\n\n{cases}\n"
    _plot([whole, *shown], machine["gpu"], root / "docs/img/families.png")
    for name, text in texts.items():
        (root / name).write_text(text, "utf-8")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("folder", type=Path, help="with the results of `python -m benchmarks`")
    parser.add_argument("engines", type=Path, help="the CSV of `python -m benchmarks.engines`")
    options = parser.parse_args(arguments)
    try:
        publish(options.folder, options.engines, Path(__file__).parents[1])
    except (OSError, ValueError) as error:
        parser.exit(1, f"nothing was published: {error}\n")


if __name__ == "__main__":
    main()
