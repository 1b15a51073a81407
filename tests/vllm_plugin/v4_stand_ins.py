"""Lets DeepSeek-V4 run without TileLang and QuACK, which `nox -s engines` does not install.

None of this is attention. vLLM's own PyTorch and Triton versions take those kernels' place.
"""

import sys
from importlib import import_module
from types import SimpleNamespace

import torch
from torch.nn.functional import rms_norm
from vllm.model_executor.kernels.mhc import mhc_post_torch, mhc_pre_torch

from cute_attention.integrations.vllm import deepseek_v4

_V4 = "vllm.models.deepseek_v4"


def _mix_for_layer(streams, *weights, norm_weight, norm_eps, **tuning):
    post, mix, x = mhc_pre_torch(streams, *weights)
    return streams, post, mix, rms_norm(x, x.shape[-1:], norm_weight, norm_eps)


def _first_mix(x, fn, *weights, **options):
    streams = x[:, None].repeat(1, fn.shape[1] // x.shape[1], 1)
    return _mix_for_layer(streams, fn, *weights, **options)


def _next_mix(x, streams, post, mix, *weights, **options):
    return _mix_for_layer(mhc_post_torch(x, streams, post, mix), *weights, **options)


def _last_mix(streams, fn, scale, base, norm_eps, eps):
    x = streams.flatten(1).float()
    shares = torch.sigmoid(rms_norm(x, x.shape[-1:], eps=norm_eps) @ fn.T * scale + base) + eps
    return (shares[..., None] * streams).sum(1).to(streams.dtype)


def install(monkeypatch):
    """The functions that the plug-in rebinds are put back at the test's end too."""
    model = import_module(f"{_V4}.nvidia.model")
    monkeypatch.setattr(model, "mhc_pre_broadcast_tilelang", _first_mix)
    monkeypatch.setattr(model, "mhc_fused_post_pre_tilelang_reuse_residual", _next_mix)
    monkeypatch.setattr(model, "mhc_post_tilelang", mhc_post_torch)
    monkeypatch.setattr(model, "hc_head_fused_kernel_tilelang", _last_mix)
    for name in ("cache_utils", "fused_indexer_q"):
        monkeypatch.setattr(import_module(f"{_V4}.common.ops.{name}"), "has_cutedsl", lambda: False)

    def compress(*, store_full_kv, store_full_fp8, **given):
        import_module(f"{_V4}.compressor").compress_norm_rope_store_triton(**given)

    compressor = SimpleNamespace(_SPARSE_ATTN_COMPRESSOR_CUTEDSL_KERNEL=compress)
    monkeypatch.setitem(sys.modules, f"{_V4}.nvidia.ops.sparse_attn_compress_cutedsl", compressor)
    layers = import_module(f"{_V4}.nvidia.flashmla")
    for name in deepseek_v4.FUNCTIONS:
        monkeypatch.setattr(layers, name, getattr(layers, name))
