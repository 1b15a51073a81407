"""The results, as a CSV file and as a Markdown table."""

import csv
import statistics
from collections import Counter
from pathlib import Path
from typing import NamedTuple


class Run(NamedTuple):
    """In seconds. The latencies are medians over the requests."""

    seconds: float
    first_token: float
    between_tokens: float  # a request's mean


class Row(NamedTuple):
    """`default` is vLLM's own choice of backend."""

    case: str
    default_s: float
    ours_s: float
    default_first_token_ms: float
    ours_first_token_ms: float
    default_between_tokens_ms: float
    ours_between_tokens_ms: float

    @property
    def speed(self) -> float:
        return self.default_s / self.ours_s


def write_csv(rows: list[Row], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*Row._fields, "speed"])
        writer.writerows([row.case, *(f"{x:.4g}" for x in (*row[1:], row.speed))] for row in rows)


def table(rows: list[Row]) -> str:
    """A pair of figures is the default's, then ours."""
    lines = [
        "| Case | Run, s | Speed | First token, ms | Between tokens, ms |",
        "|---|---|---:|---|---|",
    ]
    for row in rows:
        lines.append(
            f"| {row.case} | {row.default_s:.3f}, {row.ours_s:.3f} | {row.speed:.2f} "
            f"| {row.default_first_token_ms:.1f}, {row.ours_first_token_ms:.1f} "
            f"| {row.default_between_tokens_ms:.2f}, {row.ours_between_tokens_ms:.2f} |"
        )
    speeds = [row.speed for row in rows]
    mean = statistics.geometric_mean(speeds)
    lines += ["", f"Geometric mean {mean:.2f}, from {min(speeds):.2f} to {max(speeds):.2f}."]
    return "\n".join(lines)


def kernel_table(launches: list[tuple[int, int, str]], longest: int = 16) -> str:
    """Each launch has its start and end in ns, and a name.

    A dependent launch starts early and waits, so an overlap counts for the earlier kernel alone.
    What a run takes beyond the sum is then the host's.
    """
    times, calls, busy_until = Counter[str](), Counter[str](), 0
    for start, end, name in sorted(launches):
        times[name] += max(end - max(start, busy_until), 0)
        calls[name] += 1
        busy_until = max(busy_until, end)
    lines = [f"{times.total() / 1e6:9.1f} ms in all kernels"]
    for name, time in times.most_common(longest):
        lines.append(f"{time / 1e6:9.1f} ms {calls[name]:7} calls  {name[:110]}")
    return "\n".join(lines)
