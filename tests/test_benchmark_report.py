"""The parts of the benchmark that need no GPU."""

from benchmarks import held_out
from benchmarks.cases import CASES
from benchmarks.report import Result, summary


def test_held_out_shapes_are_fixed_and_distinct():
    names = [name for name in CASES if name.startswith("held-out/")]
    assert names == list(held_out.cases()) and len(names) == held_out.COUNT


def test_summary_ranks_cases_by_their_floor():
    lines = summary(
        [
            Result("ceiling/matmul", 800, 0, {"torch": 1}, {}),
            Result("ceiling/read", 0, 30, {"torch": 10}, {}),
            Result("a/products", 1600, 3, {"ours": 3, "peer": 3}, {}),
            Result("a/bytes", 800, 15, {"ours": 10, "peer": 40}, {}),
            Result("a/other", 800, 0, {"ours": 1, "peer": 2}, {}),
        ]
    ).splitlines()
    assert lines == [
        "- `a/*`: geometric mean 2.00, median 2.00, worst 1.00",
        "- Our time over the floor: a/bytes 2.00, a/products 1.50, a/other 1.00",
    ]
