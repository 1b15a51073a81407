"""The package on its own: NumPy-made DLPack tensors, and no PyTorch."""

import subprocess
import sys

import numpy as np
import pytest

from cute_core import UnsupportedDeviceError
from cute_mla_decode import kernel_specs, mla_decode, sparse_mla, workspace_bytes


@pytest.mark.one_arch
def test_paged_call(target):
    rng = np.random.default_rng(0)
    q, cache = (rng.normal(size=s).astype(np.float16) for s in [(1, 1, 20, 576), (30, 16, 576)])
    table = rng.permutation(30).astype(np.int32)[None]
    out = target.array(np.full((1, 1, 20, 512), np.nan, np.float16))
    lse = target.array(np.full((1, 1, 20), np.nan, np.float32))
    workspace = target.array(np.full(workspace_bytes(batch=1, heads=20), 255, np.uint8))
    inputs = [target.array(x) for x in (q, cache, table, np.array([470], np.int32))]
    mla_decode(*inputs, out=out, lse=lse, workspace=workspace)

    keys = cache[table[0]].reshape(-1, 576)[:470].astype(float)
    weights = np.exp(q[0, 0] @ keys.T / 24)
    expected = weights @ keys[:, :512] / weights.sum(-1, keepdims=True)
    assert np.linalg.norm(out.numpy()[0, 0] - expected) < 1e-3 * np.linalg.norm(expected)
    np.testing.assert_allclose(lse.numpy()[0, 0], np.log(weights.sum(-1)), atol=1e-3)


@pytest.mark.full
@pytest.mark.one_arch
def test_sparse_call(target):
    rng = np.random.default_rng(0)
    q, kv = (rng.normal(size=s).astype(np.float16) for s in [(1, 5, 576), (400, 576)])
    indices = rng.integers(-50, 400, (1, 300), np.int32)
    out = target.array(np.full((1, 5, 512), np.nan, np.float16))
    top = target.array(np.full((1, 5), -np.inf, np.float32))
    workspace = target.array(np.full(workspace_bytes(batch=1, heads=5), 255, np.uint8))
    sparse_mla(*map(target.array, (q, kv, indices)), out=out, max_score=top, workspace=workspace)

    keys = kv[indices[indices >= 0]].astype(float)
    scores = q[0] @ keys.T / 24
    expected = np.exp(scores) @ keys[:, :512] / np.exp(scores).sum(-1, keepdims=True)
    assert np.linalg.norm(out.numpy()[0] - expected) < 1e-3 * np.linalg.norm(expected)
    np.testing.assert_allclose(top.numpy()[0], scores.max(-1), atol=1e-3)


def test_host_tensors_and_other_gpus_are_refused():
    q, cache = np.zeros((1, 1, 1, 576), np.float16), np.zeros((1, 1, 576), np.float16)
    with pytest.raises(UnsupportedDeviceError, match="kernels take CUDA tensors"):
        mla_decode(q, cache, out=q[..., :512].copy(), workspace=np.zeros(1, np.uint8))
    with pytest.raises(TypeError, match="workspace must be a DLPack tensor, got NoneType"):
        mla_decode(q, cache, out=q, workspace=None)
    with pytest.raises(UnsupportedDeviceError, match="no kernel for sm_80"):
        kernel_specs("sm_80", dtype="float16")


def test_importing_and_planning_load_no_framework_and_no_dsl():
    script = """
import sys, cute_mla_decode as m
[spec.example() for arch in m.ARCHITECTURES for spec in m.kernel_specs(arch, dtype="float16")]
assert not {"cutlass", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
