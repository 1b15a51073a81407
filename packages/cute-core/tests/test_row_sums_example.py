import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.one_arch
def test_sums(target, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    matrix = np.random.default_rng(0).normal(size=(5, 77)).astype(np.float32)
    sums = target.array(np.full(5, np.nan, np.float32))
    importlib.import_module("row_sums").row_sums(target.array(matrix), sums)
    np.testing.assert_allclose(sums.numpy(), matrix.sum(1), atol=1e-5)
