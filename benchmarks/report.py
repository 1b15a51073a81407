"""Results as a table, as JSON and as a plot."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean, median

from .case import MISSING, OURS

_COLOURS = {
    OURS: "#1b7837",
    "fa3": "#5e81ac",
    "fa3-split": "#88c0d0",
    "fa4": "#b48ead",
    "cudnn": "#d08770",
}


@dataclass(frozen=True)
class Result:
    case: str
    flops: float
    bytes: float
    us: dict[str, float]
    absent: dict[str, str]

    @property
    def best_peer(self) -> str | None:
        return min(self.us.keys() - {OURS}, key=self.us.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours: above 1, we win."""
        peer = self.best_peer
        return self.us[peer] / self.us[OURS] if peer and OURS in self.us else None


HEADER = "| Case | Ours, µs | TFLOPS | GB/s | Peers, µs | Ratio |\n|---|---:|---:|---:|---|---:|"


def row(result: Result) -> str:
    cells = ["", "", ""]
    if us := result.us.get(OURS):
        cells = [f"{us:.1f}", f"{result.flops / us / 1e6:.0f}", f"{result.bytes / us / 1e3:.0f}"]
    peers = [f"{name} {us:.1f}" for name, us in result.us.items() if name != OURS]
    peers += [f"{name} {reason}" for name, reason in result.absent.items() if reason != MISSING]
    ratio = f"{result.ratio:.2f}" if result.ratio else ""
    return f"| {' | '.join([result.case, *cells, ', '.join(peers), ratio])} |"


def _over_the_floor(results: list[Result]) -> list[tuple[float, str]]:
    """Slowest first, if the run measured the ceilings: FLOPs or bytes at their rate set a floor."""
    named = {result.case: result for result in results}
    if not (matmul := named.get("ceiling/matmul")) or not (read := named.get("ceiling/read")):
        return []
    per_flop, per_byte = matmul.us["torch"] / matmul.flops, read.us["torch"] / read.bytes
    ours = (result for result in results if OURS in result.us)
    ranked = ((x.us[OURS] / max(x.flops * per_flop, x.bytes * per_byte), x.case) for x in ours)
    return sorted(ranked, reverse=True)


def summary(results: list[Result]) -> str:
    groups: dict[str, list[float]] = {}
    for result in results:
        if result.ratio:
            groups.setdefault(result.case.split("/")[0], []).append(result.ratio)
    lines = [
        f"- `{group}/*`: geometric mean {geometric_mean(ratios):.2f}, "
        f"median {median(ratios):.2f}, worst {min(ratios):.2f}"
        for group, ratios in groups.items()
    ]
    if ranked := ", ".join(f"{case} {excess:.2f}" for excess, case in _over_the_floor(results)):
        lines.append(f"- Our time over the floor: {ranked}")
    missing = sorted({name for r in results for name, why in r.absent.items() if why == MISSING})
    return "\n".join(lines + [f"- Not installed: {', '.join(missing)}"] * bool(missing))


def plot(results: list[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    shown = [result for result in results if OURS in result.us] or results
    figure = Figure(figsize=(8, 1.2 + 0.5 * len(shown)), layout="constrained")
    axes, legend = figure.subplots(), {}
    for y, result in enumerate(shown):
        height = 0.8 / max(len(result.us), 1)
        for i, (name, us) in enumerate(result.us.items()):
            speed = result.us[result.best_peer or OURS] / us
            place = y - 0.4 + (i + 0.5) * height
            bar = axes.barh(place, speed, height, color=_COLOURS.get(name, "#bbbbbb"))
            legend[name if name in _COLOURS else "other peers"] = bar
            if name == OURS:
                axes.bar_label(bar, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_yticks(range(len(shown)), [result.case for result in shown])
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.set(title=title, xlabel="speed relative to the fastest peer")
    axes.legend(list(legend.values()), list(legend), loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=110)


def write(results: list[Result], machine: dict[str, str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    table = "\n".join([HEADER, *map(row, results)])
    text = f"{', '.join(machine.values())}\n\n{table}\n\n{summary(results)}\n"
    (folder / "results.md").write_text(text, encoding="utf-8")
    cases = [asdict(result) | {"ratio": result.ratio} for result in results]
    (folder / "results.json").write_text(json.dumps({**machine, "cases": cases}, indent=1) + "\n")
