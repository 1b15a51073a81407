"""The plug-in's own Triton kernels. Without a GPU, Triton's interpreter runs them."""

import pytest
import torch
import triton.language as tl
from host_ops import write_gqa_cache
from vllm_environment import ON_GPU

from cute_attention.integrations.vllm.cache_write import write
from cute_attention.integrations.vllm.queries import fused_q

DEVICE = "cuda" if ON_GPU else "cpu"

FP8 = [  # the interpreter does not round to these as a GPU does
    pytest.param(torch.float8_e4m3fn, 1, marks=pytest.mark.gpu),
    pytest.param(torch.float8_e5m2, None, marks=pytest.mark.gpu),
]


@pytest.fixture(autouse=True)
def without_dependent_launch(monkeypatch):
    """The interpreter lacks it."""
    if not ON_GPU:
        monkeypatch.setattr(tl.extra.cuda, "gdc_wait", lambda: None)
        monkeypatch.setattr(tl.extra.cuda, "gdc_launch_dependents", lambda: None)


@pytest.mark.parametrize(("dtype", "scales"), [(torch.float16, 1), *FP8])
@pytest.mark.parametrize(
    ("heads", "dims", "heads_first"), [(8, (128, 128), False), (11, (192, 72), True)]
)
def test_a_cache_write_fills_only_its_slots(heads, dims, heads_first, dtype, scales):
    torch.manual_seed(0)
    projected = torch.randn(7, heads * (64 + sum(dims))).half()
    projected[0, -1] = 60000  # over its scale, more than FP8 holds
    _, *parts = projected.split([heads * dim for dim in (64, *dims)], dim=1)
    slots = torch.tensor([47, -1, 0, 48, 143, 95])  # the last token has none
    descales = [0.2 + torch.rand(scales or heads) / 2 for _ in dims]
    pages = (3, 2, heads, 48) if heads_first else (3, 2, 48, heads)  # of two layers
    whole = torch.randn(*pages, sum(dims)).to(dtype)

    def run(function, device):
        memory = whole.to(device, copy=True)
        cache = memory[:, 1] if heads_first else memory[:, 1].transpose(1, 2)
        source = projected.to(device)
        tokens = (source.as_strided(x.shape, x.stride(), x.storage_offset()) for x in parts)
        key, value = (x.unflatten(1, (heads, -1)) for x in tokens)
        function(key, value, cache, *(x.to(device) for x in (slots, *descales)))
        return memory.view(torch.uint8).cpu()

    expected = run(write_gqa_cache, "cpu")
    assert torch.equal(run(write, DEVICE), expected)
    assert not torch.equal(expected, whole.view(torch.uint8))


def rotated(x, angles, interleaved):
    turn = torch.polar(torch.ones_like(angles), angles)[:, None]
    if interleaved:
        return torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turn).flatten(2)
    result = torch.complex(*x.chunk(2, dim=-1)) * turn
    return torch.cat([result.real, result.imag], dim=-1)


@pytest.mark.parametrize(("heads", "q_heads", "interleaved"), [(4, 64, False), (40, 24, True)])
def test_a_sparse_layers_queries(heads, q_heads, interleaved):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        positions, angles = torch.tensor([0, 9, 3, 9])[1:], 6 * torch.rand(2, 10, 32)
        rotary = torch.randn(3, heads, 192).half()[..., 128:]
        q = (torch.randn(3, q_heads, 128) * torch.randn(3, q_heads, 1).mul(2).exp()).half()
        weights = torch.randn(3, 128 + q_heads).half()[:, 128:]
    q[0, 0] = 0
    tables = torch.cat([angles.cos(), angles.sin()], dim=-1)
    options = {"has_indexer": True, "quantize_mqa": False, "index_rope_interleave": interleaved}
    q_out, weights_out, rotary_out = fused_q(
        positions, rotary, tables[0], q, tables[1], None, None, weights, 0.5, 3.0, **options
    )

    expected = rotated(rotary.float(), angles[0, positions], interleaved=True)
    torch.testing.assert_close(rotary_out, expected.half())
    first, second = q.float().chunk(2, dim=-1)
    expected = torch.cat([rotated(first, angles[1, positions], interleaved), second], dim=-1)
    scale = (expected.abs().amax(-1).clamp(min=1e-4) / 448).log2().ceil().exp2()
    torch.testing.assert_close(weights_out, weights.float() * scale * 1.5)
    expected /= scale[..., None]
    assert q_out.dtype == torch.float8_e4m3fn
    if not ON_GPU:  # the interpreter drops a carry into the exponent, and mishandles subnormals
        is_safe = (expected.frexp().mantissa.abs() < 0.96) & (expected.abs() > 2**-6)
        q_out, expected = q_out.float()[is_safe], expected[is_safe]
    torch.testing.assert_close(q_out.float(), expected, rtol=2**-4 + 1e-5, atol=2**-10 + 1e-4)
