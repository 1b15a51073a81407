"""A thousand runs of each kind of kernel give the same bits."""

import pytest
import torch

from support.attention import FP8, assert_repeats, make_batch, make_qkv
from support.dlpack import attention
from support.overrides import choose_tiles, run_steps_beside

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16
TYPES = {"bf16": (BF16, BF16, BF16), "fp8": (FP8, FP8, FP8), "fp8-cache": (BF16, FP8, FP8)}


def cast(tensors, types):
    return [x.to(dtype) for x, dtype in zip(tensors, TYPES[types], strict=True)]


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize(("dim", "large"), [(64, True), (128, False), (128, True), (256, False)])
def test_prefill(target, monkeypatch, types, dim, large):
    choose_tiles(monkeypatch, large)
    qkv = cast(make_qkv(target, (2, 1300), (2, 1500), (15, 3), (dim, dim)), types)
    assert_repeats(lambda: attention(*qkv, causal=True, return_lse=True))


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("page", [1, 64])
@pytest.mark.parametrize("beside", [False, True])
def test_a_mixed_batch(target, monkeypatch, types, page, beside):
    run_steps_beside(monkeypatch, beside)
    qkv, options = make_batch(target, [900] + [1] * 9, [*range(1000, 6000, 500)], page, (16, 4))
    qkv = cast(qkv, types)
    assert_repeats(lambda: attention(*qkv, causal=True, return_lse=True, **options))


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_deterministic_gradients(target, dim):
    qkv = [x.requires_grad_() for x in make_qkv(target, (2, 1300), (2, 1500), (8, 2), (dim, dim))]
    out = attention(*qkv, causal=True, deterministic=True)
    given = torch.randn_like(out)
    assert_repeats(lambda: torch.autograd.grad(out, qkv, given, retain_graph=True))
