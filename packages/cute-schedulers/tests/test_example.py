import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module("ragged_scale")


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_example_compiles(example, arch, tmp_path):
    example.compile_scale(arch).export_to_c(str(tmp_path / "scale.o"), function_name="scale")
    assert arch.encode() in (tmp_path / "scale.o").read_bytes()


@pytest.mark.gpu
def test_example_runs(example, target):
    lengths = np.random.default_rng(0).integers(0, 700, 50)
    factors = np.arange(2, 52, dtype=np.float32)
    values = target.array(np.ones(lengths.sum(), np.float32))
    starts = target.array(np.cumsum([0, *lengths], dtype=np.int32))
    example.compile_scale(target.arch)(values, target.array(factors), starts, 7)
    np.testing.assert_array_equal(values.numpy(), factors.repeat(lengths))
