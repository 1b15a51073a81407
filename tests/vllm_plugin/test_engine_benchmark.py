"""The benchmark of whole runs, on a tiny model."""

import csv
from contextlib import ExitStack

import pytest
from generation import engine

from benchmarks.engines import __main__ as command
from benchmarks.engines import report, runs
from benchmarks.engines.loads import Request
from benchmarks.engines.models import Model, config_of, gqa
from benchmarks.engines.random_model import options_for
from benchmarks.engines.turns import Pair, take_turns

TINY = config_of("Qwen3", "qwen3", hidden_size=128, intermediate_size=128, **gqa(2, 1, 64))


def test_it_reports_both_sides(monkeypatch, tmp_path, capsys):
    """One engine in this process stands in for the workers. A failure spares other models."""
    started = []

    class Worker(ExitStack):
        def __init__(self, model, backend, inductor):
            super().__init__()
            started.append(backend)
            self.is_broken = model is None

        def wait(self):
            pass

        def measure(self, function, load):
            if self.is_broken:
                raise RuntimeError("out of memory")
            return getattr(runs, function)(llm, load)

    monkeypatch.setattr(command, "Worker", Worker)
    monkeypatch.setattr(command, "MODELS", {"broken": None, "tiny": Model(TINY, "auto", 1 << 20)})
    monkeypatch.setattr(command, "LOADS", {"two": [Request(9, 4), Request(3, 4)]})
    with engine(**options_for(TINY)) as llm:
        assert command.main(["--repeats=1", "--seconds=0", f"--out={tmp_path}/runs.csv"]) == 1
    (row,) = csv.DictReader((tmp_path / "runs.csv").read_text().splitlines())
    assert started == [None, "CUTE"] * 2 and row.pop("case") == "tiny/two"
    figures = {name: float(x) for name, x in row.items()}
    assert min(figures.values()) > 0
    assert figures["speed"] == pytest.approx(figures["default_s"] / figures["ours_s"], rel=0.01)
    last_token = figures["ours_first_token_ms"] + 3 * figures["ours_between_tokens_ms"]
    assert last_token == pytest.approx(1e3 * figures["ours_s"], rel=0.2)
    printed, errors = capsys.readouterr()
    assert "| tiny/two |" in printed and "Geometric mean" in printed
    assert "broken failed" in errors and "out of memory" in errors


@pytest.mark.parametrize(
    "paces",
    [
        [1, 1, 1, 1, 1, 1],
        [1, 1.5, 1.5, 1.5, 1.5, 1.5],  # only the default's first run has a quiet host
        [1.5, 1.5, 1.5, 1.5, 1.5, 1],
        [1, 1.2, 1.5, 1.5, 1.5, 1.5],
        [1, 1, 1, 1.5, 1, 1],
        [1, 1.5, 1, 1.2, 1, 1, 1, 1, 1, 1],  # three turns disagree
    ],
)
def test_a_noisy_host_does_not_change_the_speed(paces):
    """Each run, the default's and ours in turn, is slower by its pace."""
    left = iter(paces)

    def turn():
        return Pair(*(report.Run(seconds * next(left), 0, 0) for seconds in (5, 4)))

    assert take_turns(turn, fewest=3, seconds=0).speed == pytest.approx(1.25)
    assert not list(left)


def test_kernels_that_overlap_count_once():
    ms = 10**6
    launches = [(ms, 5 * ms, "b"), (0, 4 * ms, "a"), (2 * ms, 3 * ms, "c"), (7 * ms, 9 * ms, "b")]
    lines = [line.split() for line in report.kernel_table(launches).splitlines()]
    assert [(x[0], x[-1]) for x in lines] == [
        ("7.0", "kernels"),
        ("4.0", "a"),
        ("3.0", "b"),
        ("0.0", "c"),
    ]
