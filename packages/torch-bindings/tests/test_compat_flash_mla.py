"""FlashMLA's signatures and their forks, against formulas. Unused cache is NaN."""

import math

import pytest
import torch

from cute_attention.compat import flash_mla, sglang, vllm
from support.attention import FP8, FP8_CACHE_LIMIT, FP8_LIMIT, FP8_LSE_LIMIT
from support.formulas import (
    assert_matches,
    cases_in,
    chosen,
    each,
    ints,
    pages_of,
    random,
    records_of,
)

KEYS = [70, 0, 1]


def batch(device, tokens=1, **dtype):
    """The keys of each request, then the first five arguments."""
    keys = [random(device, n, 1, 576, **dtype) for n in KEYS]
    q = random(device, len(KEYS), tokens, 16, 576, **dtype)
    return keys, (q, *pages_of(keys, 64), ints(device, *KEYS), 512)


def marked(lse):
    assert (lse == -math.inf).any()
    return torch.where(lse == -math.inf, math.inf, lse)


def make_sink(device):
    """One that outweighs every key, and both infinities."""
    return torch.cat([torch.tensor([30, math.inf, -math.inf]), torch.randn(13) + 3]).to(device)


def case_decode(device):
    keys, inputs = batch(device)
    out, lse = flash_mla.flash_mla_with_kvcache(*inputs, *flash_mla.get_mla_metadata())
    expected, expected_lse = each(inputs[0], keys, join=torch.stack)
    assert_matches(out, lse, expected, marked(expected_lse).permute(0, 2, 1))


def case_causal_decode_in_every_dialect(device):
    keys, inputs = batch(device, 2)
    expected, lse = each(inputs[0], keys, join=torch.stack, scale=0.07, causal=True)
    for module, arguments in [
        (flash_mla, ()),
        (vllm, (inputs[3], 32, 1)),
        (sglang, ()),
        (sglang, (inputs[3], 32, 1)),
    ]:
        result = module.flash_mla_with_kvcache(
            *inputs, *module.get_mla_metadata(*arguments), 0.07, True
        )
        assert_matches(*result, expected, marked(lse).mT)
    out, plan = expected.bfloat16().fill_(math.nan), vllm.get_mla_metadata()
    assert vllm.flash_mla_with_kvcache(*inputs, *plan, 0.07, True, out=out)[0] is out
    assert_matches(out, None, expected)


def case_fp8_decode(device):
    keys, inputs = batch(device, dtype=FP8)
    descales = [torch.tensor([x], device=device) for x in (0.75, 1.5)]
    exact = inputs[0].double() * 0.75, [k.double() * 1.5 for k in keys]
    expected, lse = each(*exact, join=torch.stack)
    for function, plan in [
        (vllm.flash_mla_with_kvcache_fp8, vllm.get_mla_metadata_dense_fp8(inputs[3], 16, 1)),
        (sglang.flash_mla_with_kvcache, sglang.get_mla_metadata(inputs[3], 16, 1, None, True)),
    ]:
        result = function(*inputs, *plan, None, True, *descales)
        assert_matches(*result, expected, marked(lse).mT, FP8_LIMIT, FP8_LSE_LIMIT)


def case_sparse_decode(device):
    """With SGLang's dummy table, and lengths that would hide every key."""
    (cache, keys), q = records_of(device, 3), random(device, 3, 2, 16, 576)
    indices, sink = torch.randint(-9, 200, (3, 2, 128)).int().to(device), make_sink(device)
    flat = q.flatten(0, 1), keys, indices.flatten(0, 1), [128, 128, 0, 0, 50, 50]
    expected, lse = chosen(*flat, sink=sink)[0], marked(chosen(*flat)[1])
    dummies = indices.new_empty(3, 0), ints(device, 0, 0, 0)
    options = {"indices": indices, "attn_sink": sink, "topk_length": ints(device, 128, 0, 50)}
    for module, stored in ((flash_mla, cache), (vllm, cache), (sglang, cache.view(FP8))):
        result = module.flash_mla_with_kvcache(
            q, stored, *dummies, 512, *module.get_mla_metadata(), is_fp8_kvcache=True, **options
        )
        assert_matches(
            *result, expected.view(3, 2, 16, 512), lse.view(3, 2, 16).mT, FP8_CACHE_LIMIT
        )


def case_sparse_prefill(device):
    q, kv, counts = random(device, 4, 16, 576), random(device, 90, 1, 576), [128, 0, 128, 9]
    indices, sink = torch.randint(-9, 99, (4, 128)).int().to(device), make_sink(device)
    expected = chosen(q, kv, indices, counts, scale=0.05, sink=sink)[0]
    lse = marked(chosen(q, kv, indices, counts, scale=0.05)[1])
    scores = 0.05 * torch.einsum("ihd,ijd->ihj", q.double(), kv[indices.clamp(0, 89), 0].double())
    unused = torch.arange(128, device=device) >= ints(device, *counts)[:, None]
    unused |= (indices < 0) | (indices > 89)
    largest = scores.masked_fill(unused[:, None], -math.inf).amax(-1)
    inputs = q, kv, indices[:, None], 0.05, 512, sink, ints(device, *counts)
    out = q.new_empty(4, 16, 512)
    for base, result in [
        (math.e, flash_mla.flash_mla_sparse_fwd(*inputs)),
        (math.e, (out, *vllm.flash_mla_sparse_fwd(*inputs, out)[1:])),
        (math.e, sglang.flash_mla_sparse_fwd(*inputs, use_legacy=False)),
        (2, sglang.flash_mla_sparse_fwd(*inputs)),
    ]:
        assert_matches(result[0], result[2], expected, lse / math.log(base))
        assert_matches(result[0], result[1], expected, largest / math.log(base))


PLAIN, ON_KERNELS = cases_in(globals(), "decode")


@pytest.mark.parametrize("case", PLAIN)
def test_on_the_reference(case):
    torch.manual_seed(0)
    case("cpu")


@pytest.mark.one_arch
@pytest.mark.parametrize("case", ON_KERNELS)
def test_on_kernels(target, case):
    torch.manual_seed(0)
    case(target.torch_device)


def test_plans_fit_the_buffers_that_engines_copy_them_to():
    lengths = ints("cpu", 5, 6, 7)
    for plan, splits in (
        sglang.get_mla_metadata(lengths, 16, 1),
        vllm.get_mla_metadata_dense_fp8(lengths, 16, 1),
    ):
        assert (plan.shape, splits.shape) == ((1, 8), (4,))
        assert plan.dtype == splits.dtype == torch.int32
    for plan, splits in (sglang.get_mla_metadata(), vllm.get_mla_metadata(lengths, 16, 1)):
        assert isinstance(plan, flash_mla.FlashMLASchedMeta)
        assert plan.tile_scheduler_metadata is plan.num_splits is splits is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_table": None}, "block_table must be given without indices"),
        ({"topk_length": ints("cpu", 1, 1, 1)}, "topk_length is not implemented without indices"),
        ({"indices": ints("cpu", 0), "causal": True}, "causal must be False with indices"),
        ({"attn_sink": torch.zeros(1)}, r"attn_sink must have shape \(heads,\) = \(16,\)"),
    ],
)
def test_bad_combinations_raise(change, message):
    names = "q", "k_cache", "block_table", "cache_seqlens", "head_dim_v"
    inputs = dict(zip(names, batch("cpu")[1], strict=True))
    with pytest.raises((NotImplementedError, ValueError), match=message):
        flash_mla.flash_mla_with_kvcache(**inputs | change, tile_scheduler_metadata=None)
