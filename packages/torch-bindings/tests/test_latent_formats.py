"""What a latent cache's bytes mean, and that every format reaches the functions and `compat`."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import cute_attention
from cute_attention import append_mla_cache, mla_decode, sparse_mla
from cute_attention._cli.selftest_latent import Format, cases
from cute_attention.compat import flash_attn_4, flash_mla, flashinfer, sglang, vllm
from cute_mla_decode import cache_formats, sparse_kernel_specs
from cute_mla_decode.cache_formats import CACHE_FORMATS
from support.attention import FP8
from support.formats import make_dense_call, make_sparse_call
from triton_paged_metadata import _cache_formats

BF16 = torch.bfloat16
CPU = SimpleNamespace(torch_device="cpu")
ONE = torch.ones(1)


def test_the_append_ships_the_same_table():
    source, copy = (Path(x.__file__).read_text() for x in (cache_formats, _cache_formats))
    assert copy == source, "run `nox -s formats`"


def test_the_widths_of_packed_keys():
    widths = {name: row.width for name, row in CACHE_FORMATS.items() if row.scales}
    v41 = {"v41": 528, "v41_fp4": 288, "v41_apart": 528, "v41_fp4_apart": 288}
    assert widths == {"v32": 656, "v32_no_rope": 528, "v4": 584, **v41}


def value_of(cache, slot, name):
    """A token that sees one key gets its latent channels."""
    q = torch.zeros(1, 1, CACHE_FORMATS[name].key, dtype=torch.float64)
    return sparse_mla(q, cache, torch.tensor([[slot]]).int(), kv_format=name)[0, 0].float()


def as_bytes(*fields):
    return torch.cat([x.flatten().view(torch.uint8) for x in fields])


def test_layouts_as_the_engines_write_them():
    codes, powers = torch.randn(2, 512).to(FP8), torch.randint(120, 135, (2, 16)).to(torch.uint8)
    values, scales, tail = codes[1].float(), 2.0 ** (powers[1] - 127.0), torch.randn(2, 64).to(BF16)

    page = as_bytes(codes[0, :448], tail[0], codes[1, :448], tail[1], powers[:, :8])
    wanted = torch.cat([values[:448] * scales[:7].repeat_interleave(64), tail[1]])
    assert torch.equal(value_of(page.view(1, 2, 584), 1, "v4"), wanted)

    row = as_bytes(codes[1], powers[1])[None]
    assert torch.equal(value_of(row, 0, "v41"), values * scales.repeat_interleave(32))
    page = as_bytes(codes, powers).view(1, 2, 528)
    assert torch.equal(value_of(page, 1, "v41_apart"), value_of(row, 0, "v41"))
    row = as_bytes(codes[1], 3 * scales[:4])[None]
    assert torch.equal(
        value_of(row, 0, "v32_no_rope"), values * 3 * scales[:4].repeat_interleave(128)
    )

    pairs = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    wanted = torch.cat([sizes, -sizes]) * values[:32, None]
    row = as_bytes(pairs.repeat(32), codes[1, :32])[None]
    assert torch.equal(value_of(row, 0, "v41_fp4"), wanted.flatten())
    page = as_bytes(pairs.repeat(64), codes[:, :32]).view(1, 2, 288)
    assert torch.equal(value_of(page, 1, "v41_fp4_apart"), wanted.flatten())


@pytest.mark.parametrize("name", [name for name, row in CACHE_FORMATS.items() if row.codes])
def test_what_is_appended_is_read_back(name):
    row = CACHE_FORMATS[name]
    keys = torch.randn(3, row.key) * 2.0 ** (torch.arange(row.key) // 64 % 4)
    cache = torch.full((2, 4, row.width), 0xFF, dtype=torch.uint8)
    append_mla_cache(cache, keys, torch.tensor([1, 6, 7]), kv_format=name)
    wanted = keys[1, : row.latent]
    limit = 0.15 if row.codes == "e2m1" else 0.04
    assert (value_of(cache, 6, name) - wanted).norm() < limit * wanted.norm()


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


LIST = zeros(1, 8, dtype=torch.int32)
V4 = zeros(2, 4, 584)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv": zeros(8, 528)}, "kv_format must be 'v32_no_rope', 'v41' or 'v41_apart'"),
        ({"kv": zeros(2, 4, 288)}, "kv_format must be 'v41_fp4' or 'v41_fp4_apart'"),
        ({"kv_format": "v41"}, "kv_format must be 'v4'"),
        ({"kv_format": "V4"}, "kv_format must be one of"),
        ({"kv": zeros(8, 656)}, "kv must be 512 wide like q"),
        ({"kv": zeros(8, 576)}, "kv must be 512 wide like q"),
        ({"kv": zeros(8, 584)}, "kv must be .pages, page size, 584"),
        ({"kv": zeros(2, 4, 592)[..., :584]}, "each page's bytes contiguous"),
        ({"kv": V4.bfloat16()}, "kv must be uint8"),
        ({"q": zeros(1, 2, 512, dtype=FP8)}, "kv must be 512 wide like q"),
        ({"q": zeros(1, 2, 448, dtype=BF16)}, "q must be 576, 512 or 320 wide"),
        ({"extra_kv": V4}, "extra_indices must be given"),
        ({"extra_indices": LIST}, "extra_indices must be None"),
        ({"extra_kv": zeros(8, 288), "extra_indices": LIST}, "extra_kv must be 584 wide"),
        ({"extra_kv": V4, "extra_indices": LIST[0]}, "extra_indices must have shape"),
        ({"kv_descale": ONE}, "kv_descale must be None unless"),
        ({"kv": zeros(8, 512, dtype=FP8), "kv_descale": ONE.repeat(2)}, "must have one element"),
    ],
)
def test_a_mismatch_never_reads_as_numbers(change, message):
    call = {"q": zeros(1, 2, 512, dtype=BF16), "kv": V4, "indices": LIST}
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        sparse_mla(**call | change)


def test_other_refusals():
    with pytest.raises(ValueError, match="kv_format must be 'v32_no_rope' or 'v41'"):
        append_mla_cache(zeros(8, 528), torch.zeros(1, 512), torch.zeros(1).long())
    with pytest.raises(NotImplementedError, match="on Hopper, extra_kv must have kv's format"):
        sparse_kernel_specs("sm_90a", dtype="bfloat16", kv_format="v41", extra_format="v41_fp4")
    q, cache = zeros(1, 1, 4, 576, dtype=BF16), zeros(1, 8, 2, 576, dtype=BF16)
    with pytest.raises(ValueError, match="kv_descale must be a pair only"):
        mla_decode(q, cache, kv_descale=(ONE, ONE))
    with pytest.raises(NotImplementedError, match="variant must be None with several KV heads"):
        mla_decode(q, cache, variant=cute_attention.SoftCap(3.0))
    with pytest.raises(ValueError, match="kv_cache must have heads that divide"):
        mla_decode(q[:, :, :3], cache)
    with pytest.raises(NotImplementedError, match="head_dim_v must be 256"):
        flash_mla.flash_mla_with_kvcache(q[..., :320], cache[..., :320], LIST, LIST[0], 512, None)


def test_kv_heads_serve_consecutive_heads():
    q, cache = torch.randn(2, 1, 6, 320), torch.randn(2, 9, 2, 320)
    apart = [mla_decode(q[:, :, 3 * i : 3 * i + 3], cache[:, :, i]) for i in (0, 1)]
    torch.testing.assert_close(mla_decode(q, cache), torch.cat(apart, dim=2))


def test_under_torch_compile():
    sparse = make_sparse_call(CPU, "v41", 3, extra="v41_fp4", k=20)
    dense = make_dense_call(CPU, "256+64_e4m3", 3) | {"kv_descale": (0.5 * ONE, 2 * ONE)}
    keys, slots = torch.randn(1, 512), sparse["indices"].clamp(0, 64).amax().long()[None]

    def step(cache):
        append_mla_cache(cache, keys, slots, kv_format="v41")
        return sparse_mla(**sparse | {"kv": cache}), mla_decode(**dense)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    caches = sparse["kv"].clone(), sparse["kv"].clone()
    torch.testing.assert_close(compiled(caches[0]), step(caches[1]), atol=0, rtol=0)
    assert torch.equal(*caches) and not torch.equal(caches[0], sparse["kv"])


@pytest.mark.parametrize(
    ("module", "name", "extra", "options"),
    [
        *((module, "v4", "v4", {}) for module in (flash_mla, vllm, sglang)),
        *((module, "v41", "v41_fp4", {}) for module in (flash_mla, vllm)),
        (sglang, "v41", "v41_fp4", {"use_legacy": False}),
        (sglang, "v41_apart", "v41_fp4_apart", {}),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_flash_mlas_call_for_deepseek_v4(module, name, extra, options):
    call = make_sparse_call(CPU, name, 3, extra=extra, k=20)
    lengths, sink = torch.tensor([[20, 7], [30, 150]]).int(), torch.tensor([0.0, 3.0, 6.0])
    wanted = sparse_mla(**call, topk_length=lengths[0], extra_topk_length=lengths[1], sink=sink)
    out, _ = module.flash_mla_with_kvcache(
        call["q"][:, None], call["kv"].unsqueeze(-2), None, None, 512, module.get_mla_metadata()[0],
        indices=call["indices"][:, None], attn_sink=sink, topk_length=lengths[0],
        extra_k_cache=call["extra_kv"].unsqueeze(-2), extra_topk_length=lengths[1],
        extra_indices_in_kvcache=call["extra_indices"][:, None], **options,
    )  # fmt: skip
    torch.testing.assert_close(out[:, 0], wanted, atol=1e-2, rtol=1e-2)


def test_sglang_without_a_rotary_part():
    call = make_sparse_call(CPU, "v32_no_rope", 3, k=20)
    inputs = call["q"][:, None], call["kv"].unsqueeze(-2), None, None, 512
    indices = call["indices"][:, None]
    for plan, name in ((LIST, None), (sglang.get_mla_metadata()[0], "V32_NO_ROPE")):
        out, _ = sglang.flash_mla_with_kvcache(*inputs, plan, indices=indices, kv_format=name)
        assert torch.equal(out[:, 0], sparse_mla(**call))
    with pytest.raises(ValueError, match="kv_format must be"):
        sglang.flash_mla_with_kvcache(*inputs, LIST, indices=indices, kv_format="V32")

    call = make_dense_call(CPU, "512+0", 3)
    out = sglang.flash_attn_with_kvcache(
        None, None, call["kv_cache"].unsqueeze(-2), qv=call["q"], only_qv=True, causal=True,
        page_table=call["page_table"], cache_seqlens=call["seqlens"],
    )  # fmt: skip
    assert torch.equal(out, mla_decode(**call))


def test_flash_attention_4_gathers_without_a_rotary_part():
    q, v = torch.randn(1, 2, 3, 512).to(BF16), torch.randn(1, 9, 1, 512).to(BF16)
    indices = torch.randint(9, (1, 2, 4)).int()
    out, _ = flash_attn_4.flash_attn_func(None, None, v, qv=q, gather_kv_indices=indices)
    assert torch.equal(out, sparse_mla(q, v[0], indices))


@pytest.mark.parametrize("bmm1", [0.02, 0.02 * ONE], ids=["number", "tensor"])
def test_flashinfers_sparse_call_with_an_fp8_query(bmm1):
    call = make_sparse_call(CPU, "512+64", 3, FP8, k=20)
    q, cache, indices = call["q"][:, None], call["kv"].view(FP8), call["indices"][:, None]
    out = flashinfer.trtllm_batch_decode_with_kv_cache_mla(
        q, cache[:, None], None, 128, 512, 64, indices, None, 0, 20, bmm1_scale=bmm1, bmm2_scale=2.0
    )
    wanted = sparse_mla(q.double(), cache.double(), indices, scale=0.02, out_scale=2.0)
    torch.testing.assert_close(out.double(), wanted, atol=1e-2, rtol=1e-2)


def test_flashinfers_wrapper_scales_both_parts():
    q, cache = torch.randn(1, 3, 320).to(BF16), torch.randn(1, 16, 320).to(FP8)
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(zeros(1))
    starts, lengths = torch.tensor([0, 1]).int(), torch.tensor([11]).int()
    wrapper.plan(starts, starts, starts[:1], lengths, 3, 256, 64, 16, False, 1 / math.sqrt(320))
    out = wrapper.run(*q.split(256, -1), *cache.split(256, -1), ckv_scale=0.5, kpe_scale=3.0)
    keys = cache.double() * torch.tensor([0.5] * 256 + [3.0] * 64)
    wanted = mla_decode(q[None].double(), keys, seqlens=lengths)[0]
    torch.testing.assert_close(out.double(), wanted, atol=1e-2, rtol=1e-2)


def test_precompile_lists_the_formats_kernels(monkeypatch):
    asked = []
    monkeypatch.setattr("cute_core.precompile", lambda specs, **_: asked.extend(specs))
    cute_attention.precompile(
        head_dims=[],
        mla_dtypes=[BF16],
        sparse_mla_dtypes=[BF16, FP8],
        mla_formats=["256+64", "v4/v4"],
        architectures=["sm_100a"],
    )
    for case in (
        Format("256+64", BF16, 128, is_sparse=False),
        Format("256+64", FP8, 16, is_sparse=True),
        Format("v4", BF16, 128, is_sparse=True, extra="v4"),
    ):
        assert set(case.specs("sm_100a")) <= set(asked)
    with pytest.raises(ValueError, match="mla_formats must name second caches"):
        cute_attention.precompile(sparse_mla_dtypes=[BF16], mla_formats=["v4/v41"])


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_selftest_has_every_format(arch):
    found = [case for case in cases(arch, quick=False) if isinstance(case, Format)]
    assert {case.name for case in found} == set(CACHE_FORMATS)
    for case in found:
        assert case.specs(arch)
        if arch == "sm_100a" and case.heads == 16:  # the reference in the kernels' place
            assert case.verdict("cpu", tokens=70).startswith("ok")
