"""The package on its own: NumPy-made DLPack tensors, and no PyTorch."""

import subprocess
import sys

import numpy as np
import pytest

from cute_core import UnsupportedDeviceError
from cute_fmha_prefill import attention


def causal_attention(q, k, v):
    """One request with one key head, in float64."""
    scores = np.einsum("ihd,jd->ihj", q.astype(float), k[:, 0].astype(float)) / q.shape[-1] ** 0.5
    weights = np.exp(scores) * np.tri(len(q), len(k), len(k) - len(q))[:, None]
    return weights @ v[:, 0].astype(float) / weights.sum(-1)[..., None], np.log(weights.sum(-1))


@pytest.mark.parametrize("with_counter", [False, True])
@pytest.mark.one_arch
def test_ragged_call(target, with_counter):
    rng = np.random.default_rng(0)
    q, k, v = (
        rng.normal(size=s).astype(np.float16) for s in [(200, 3, 64), (450, 1, 64), (450, 1, 64)]
    )
    out, lse = np.full_like(q, np.nan), np.full(q.shape[:2], np.nan, np.float32)
    q_starts, k_starts = np.array([[0, 140, 200], [0, 150, 450]], np.int32)
    arrays = {"out": out, "lse": lse, "cu_seqlens_q": q_starts, "cu_seqlens_k": k_starts}
    arrays |= {"counter": np.zeros(1, np.int32)} if with_counter else {}
    arrays = {name: target.array(values) for name, values in arrays.items()}
    inputs = [target.array(x) for x in (q, k, v)]
    attention(*inputs, causal=True, **arrays)

    for rows, keys in [(slice(140), slice(150)), (slice(140, 200), slice(150, 450))]:
        expected, expected_lse = causal_attention(q[rows], k[keys], v[keys])
        error = arrays["out"].numpy()[rows] - expected
        assert np.linalg.norm(error) < 1e-3 * np.linalg.norm(expected)
        np.testing.assert_allclose(arrays["lse"].numpy()[rows], expected_lse, atol=1e-3)
    assert not with_counter or arrays["counter"].numpy() == [0]


def test_host_tensors_are_refused():
    x = np.zeros((1, 1, 1, 64), np.float16)
    with pytest.raises(UnsupportedDeviceError, match="kernels take CUDA tensors"):
        attention(x, x, x, out=x.copy())
    with pytest.raises(TypeError, match="out must be a DLPack tensor, got NoneType"):
        attention(x, x, x, out=None)


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("name", "values", "error", "message"),
    [
        ("lse", np.zeros((1, 1, 1), np.float16), TypeError, "lse must be float32, got float16"),
        ("lse", np.zeros((1, 2), np.float32), ValueError, r"lse must have shape \(1, 1, 1\)"),
        ("counter", np.zeros(1, np.int64), ValueError, "counter must be int32"),
    ],
)
def test_bad_buffers(target, name, values, error, message):
    x = target.array(np.zeros((1, 1, 1, 64), np.float16))
    with pytest.raises(error, match=message):
        attention(x, x, x, out=target.array(x.host), **{name: target.array(values)})


def test_importing_and_planning_load_no_framework_and_no_dsl():
    script = """
import sys, cute_fmha_prefill
cute_fmha_prefill.kernel_specs("sm_90a", dtype="float16", head_dim=64)[0].example()
assert not {"cutlass", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
