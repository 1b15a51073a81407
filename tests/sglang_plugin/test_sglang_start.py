"""The hooks at SGLang's start, the warm-up, the log, and the calls that stay SGLang's."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import flashinfer.decode
import pytest
import torch
from sglang.kernels.ops.attention import flash_attention, flash_attention_v4, flash_mla_interface
from sglang.kernels.ops.attention.dsv4.kv_layout import KVLayout
from sglang.srt.arg_groups import overrides
from sglang.srt.layers.attention.flashmla_backend import FlashMLABackend
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang_environment import DEVICE
from sglang_runner import (
    BF16,
    FP8,
    LATENT,
    ints,
    layer,
    randn,
    start,
    start_deepseek_v4,
    start_sparse,
    without_a_gpu,
)

from cute_attention import reference
from cute_attention.integrations import sglang as plug_in
from cute_attention.integrations._warm_up import WarmUp
from cute_mla_decode.cache_formats import CACHE_FORMATS
from support.attention import FP8_LIMIT
from support.formats import make_sparse_call
from support.idle_gpu import idle_gpu


def test_the_log_names_each_kind_of_layer_once(log):
    windowed = layer(8, 2, 64, sliding_window_size=127, logit_cap=50.0)
    for _ in range(2):
        start("fa3", [layer(8, 2, 64), layer(8, 2, 64), windowed, layer(8, 2, 36)])
    assert log()[:2] == [
        "CUTE runs 2 attention modules with 8/2 heads of dim 64.",
        "CUTE runs 1 attention module with 8/2 heads of dim 64, a window of 128, SoftCap.",
    ]
    assert log()[2].startswith("CUTE leaves 1 attention module with 8/2 heads of dim 36 to SGLang")
    assert all("kernels are ready" in line for line in log()[3:])


def test_other_backends_and_widths_are_left_to_sglang(log):
    start("triton", [layer(8, 2, 64)])
    start("fa3", [layer(8, 1, 192)], latent=LATENT | {"kv_lora_rank": 128})
    assert "leaves the backend triton" in log()[0] and "got 128 + 64" in log()[1]
    assert len(log()) == 2


@pytest.mark.parametrize(
    ("gpu", "model", "expected"),
    [
        ("sm90", {}, "fa3"),
        ("sm100", {}, "fa4"),
        ("sm100", LATENT, "fa4"),
        ("sm100", LATENT | {"kv_lora_rank": 256}, "fa4"),
        ("sm100", LATENT | {"kv_lora_rank": 128}, "theirs"),
        ("sm90", {"is_encoder_decoder": True}, "theirs"),
        ("sm80", {}, "theirs"),
    ],
)
def test_the_default_backend_is_one_that_runs_our_kernels(gpu, model, expected, monkeypatch):
    platform = SimpleNamespace(is_sm90=gpu == "sm90", is_sm100=gpu == "sm100")
    monkeypatch.setattr(plug_in, "get_platform", lambda: platform)
    stock = overrides.get_default_attn_backend.__wrapped__.__globals__
    outside = SimpleNamespace(
        is_out_of_tree=lambda: True, get_default_attention_backend=lambda: "theirs"
    )
    monkeypatch.setitem(stock, "current_platform", outside)
    config = SimpleNamespace(**{"is_encoder_decoder": False} | model)
    assert overrides.get_default_attn_backend(None, "kv_lora_rank" in model, config) == expected


def test_a_refused_call_is_sglangs_and_is_logged_once(log):
    start("fa3", [])
    q, offsets = randn(4, 2, 64), ints(0, 4)
    stock = mock.Mock(return_value=("theirs", None))
    with mock.patch.object(flash_attention_v4, "_flash_attn_varlen_func", stock):
        for _ in range(2):
            out = flash_attention_v4.flash_attn_varlen_func(
                q, q, q, offsets, offsets, score_mod=abs
            )
    assert out == "theirs" and stock.call_args.kwargs["score_mod"] is abs
    assert sum("leaves some calls to FlashAttention-4" in line for line in log()) == 1


def test_version_4_has_its_own_order_and_names():
    start("fa4", [])
    q, offsets, used, sink = randn(9, 2, 64), ints(0, 9), ints(5), randn(2)
    out = flash_attention_v4.flash_attn_varlen_func(
        q, q, q, offsets, offsets, None, None, used, learnable_sink=sink
    )
    ragged = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    expected = reference.attention(q, q, q, seqused_k=used, sink=sink, **ragged)
    torch.testing.assert_close(out, expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("left", [-1, 5])
def test_gemmas_image_mask_is_ours(left, log, monkeypatch):
    helpers = (
        "sglang.kernels.ops.attention.flash_attn.cute.utils"  # only SGLang's kernel calls them
    )
    monkeypatch.setitem(sys.modules, helpers, mock.Mock())
    start("fa4", [])
    q, k, v, offsets = randn(12, 2, 64), randn(2, 16, 1, 64), randn(2, 16, 1, 64), ints(0, 10, 12)
    ranges = ints([-1, -1], *[[5, 12]] * 8, [-1, -1], *[[0, 1]] * 2)
    out = flash_attention.flash_attn_with_kvcache(
        q=q, k_cache=k, v_cache=v, page_table=ints([0], [1]), cache_seqlens=ints(14, 2),
        cu_seqlens_q=offsets, mask_mod=flash_attention_v4.make_image_mask_mod(left),
        aux_tensors=[ranges, offsets], ver=4,
    )  # fmt: skip
    position, key = ints(*range(4, 14), 0, 1)[:, None], ints(*range(16))
    seen = (key <= position) | ((key >= ranges[:, :1]) & (key <= ranges[:, 1:]))
    seen &= (key >= position - left) | (left < 0)
    keys, values = (x[[0] * 10 + [1] * 2, :, 0].float() for x in (k, v))
    weights = (q.float() @ keys.mT / 8).masked_fill(~seen[:, None], -torch.inf).softmax(-1)
    torch.testing.assert_close(out.float(), weights @ values, atol=0.02, rtol=0.02)
    assert not any("leaves" in line for line in log())


def test_flashmla_reads_past_the_columns_that_a_graph_captured():
    start("flashmla", [], latent=LATENT, page_size=64)
    q, cache = randn(2, 1, 16, 576), randn(4, 64, 1, 576)
    table, lengths = ints([3, 0, 1], [2, 1, 1], [0, 0, 0])[:2], ints(130, 9)
    out, _ = FlashMLABackend._call_flash_mla_with_kvcache(
        None, q=q, k_cache=cache, block_table=table[:, :1], cache_seqlens=lengths, head_dim_v=512,
        tile_scheduler_metadata=ints([0] * 8), softmax_scale=0.04, causal=True,
    )  # fmt: skip
    expected = reference.mla_decode(q, cache[:, :, 0], table, lengths, scale=0.04)
    torch.testing.assert_close(out, expected, atol=0.02, rtol=0.02)


def paged_call(lengths, heads, k, v, dtype=BF16, **options):
    """As the backend `fa3` makes it, for requests with so many queries and 4096 keys."""
    offsets = ints(0, *lengths).cumsum(0).int()
    flash_attention.flash_attn_with_kvcache(
        q=torch.empty(sum(lengths), heads, k.shape[-1], dtype=dtype),
        k_cache=k,
        v_cache=v,
        page_table=torch.zeros(len(lengths), 4096 // k.shape[1], dtype=torch.int32),
        cache_seqlens=ints(*[4096] * len(lengths)),
        cu_seqlens_q=offsets,
        causal=True,
        **options,
    )


STEPS = [1], [1] * 200, [4] * 16, [4000], [1] * 50 + [2000], [30, 7]


@without_a_gpu
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_no_gqa_step_needs_another_kernel(arch, log):
    drafts = {"page_size": 64, "spec_algorithm": SpeculativeAlgorithm.EAGLE}
    with idle_gpu(arch) as loaded:
        start("fa4", [layer(32, 8, 128, logit_cap=30.0)], kv_cache_dtype=FP8, **drafts)
        ready = set(loaded)
        for lengths in STEPS:
            for page_size, dtype in ((64, FP8), (64, BF16), (1, FP8)):
                k = torch.empty(8, page_size, 8, 128, dtype=FP8)
                paged_call(lengths, 32, k, k.clone(), dtype, softcap=30.0, ver=4)
    assert loaded == ready and not any("leaves" in line for line in log())


@without_a_gpu
def test_no_latent_step_needs_another_kernel(log):
    with idle_gpu("sm_90a") as loaded:
        start_sparse()
        ready = set(loaded)
        latent, rotary = torch.empty(64, 1, 1, 576, dtype=BF16).split([512, 64], dim=-1)
        for lengths in STEPS:
            paged_call(lengths, 16, rotary, latent, qv=torch.empty(sum(lengths), 16, 512).to(BF16))
            q, offsets = torch.empty(sum(lengths), 16, 192).to(BF16), ints(0, *lengths).cumsum(0)
            flash_attention.flash_attn_varlen_func(q, q, q[..., :128], *[offsets.int()] * 2)
    assert loaded == ready and not any("leaves some calls" in line for line in log())


def trtllm_call(q, cache, indices):
    """As the backend `dsa` makes it."""
    return flashinfer.decode.trtllm_batch_decode_with_kv_cache_mla(
        query=q[:, None],
        block_tables=indices[:, None],
        seq_lens=ints(*[4096] * len(q)),
        kv_cache=cache.view(FP8)[:, None],
        workspace_buffer=None,
        qk_nope_head_dim=128,
        kv_lora_rank=512,
        qk_rope_head_dim=q.shape[-1] - 512,
        max_seq_len=4096,
        sparse_mla_top_k=indices.shape[-1],
        bmm1_scale=0.03,
        backend="trtllm-gen",
        skip_softmax_threshold_scale_factor=None,
        sparse_mla_top_k_lens=None,
        multi_ctas_kv_counter_buffer=None,
    )[:, 0]


def start_trtllm(rotary):
    kernels = {"dsa_prefill_backend": "trtllm", "dsa_decode_backend": "trtllm"}
    layers, latent = [layer(16, 1, 512 + rotary)], LATENT | {"qk_rope_head_dim": rotary}
    with mock.patch.object(WarmUp, "indexer_logits"):  # Triton's interpreter cannot take Gluon
        start("dsa", layers, latent=latent, page_size=64, kv_cache_dtype=FP8, arguments=kernels)


@without_a_gpu
@pytest.mark.parametrize("rotary", [64, 0])
def test_blackwells_sparse_steps_need_no_other_kernel(rotary, log):
    with idle_gpu("sm_100a") as loaded:
        start_trtllm(rotary)
        ready = set(loaded)
        cache = torch.empty(4, 64, 512 + rotary, dtype=FP8)
        for tokens in (1, 300):
            q = torch.empty(tokens, 16, 512 + rotary, dtype=FP8)
            trtllm_call(q, cache, torch.empty(tokens, 2048, dtype=torch.int32))
    assert loaded == ready and not any("leaves" in line for line in log())


@pytest.mark.arch("sm_100a")
def test_blackwells_default_sparse_call(target):
    with idle_gpu("sm_100a") if DEVICE == "cpu" else nullcontext():  # to compile only one kernel
        start_trtllm(rotary=64)
    call = make_sparse_call(target, "512+64", 16, FP8)
    out = trtllm_call(call["q"], call["kv"], call["indices"])
    exact = call["q"].double(), call["kv"].view(FP8).double(), call["indices"]
    wanted = reference.sparse_mla(*exact, scale=0.03)
    assert (out - wanted).norm() < FP8_LIMIT * wanted.norm()


def v4_call(call):
    """As the backend `dsv4` makes it."""
    return flash_mla_interface.flash_mla_with_kvcache(
        q=call["q"][:, None],
        k_cache=call["kv"].unsqueeze(-2),
        head_dim_v=512,
        block_table=None,
        cache_seqlens=None,
        tile_scheduler_metadata=flash_mla_interface.get_mla_metadata()[0],
        softmax_scale=512**-0.5,
        is_fp8_kvcache=True,
        indices=call["indices"][:, None],
        topk_length=None,
        attn_sink=call["sink"],
        extra_k_cache=call["extra_kv"].unsqueeze(-2),
        extra_indices_in_kvcache=call["extra_indices"][:, None],
        extra_topk_length=None,
    )[0][:, 0]


@without_a_gpu
@pytest.mark.parametrize(
    ("layouts", "names"),
    [
        ((KVLayout.V4, KVLayout.V4), ("v4", "v4")),
        ((KVLayout.V41, KVLayout.V41_FP4), ("v41_apart", "v41_fp4_apart")),
        ((KVLayout.V41_NEW, KVLayout.V41_FP4_NEW), ("v41", "v41_fp4")),
    ],
    ids=["v4", "v41", "v41_new"],
)
def test_deepseek_v4s_layouts(layouts, names, log):
    for layout, row in zip(layouts, map(CACHE_FORMATS.get, names), strict=True):
        assert (layout.bytes_per_token, layout.tile_size) == (row.width, row.scale_group)
        apart = row.row_bytes, 64 * row.row_bytes, row.scale_bytes
        beside = row.width, row.code_bytes, row.width
        assert layout.row_addressing(64) == (apart if row.scales_apart else beside)
    call = make_sparse_call(SimpleNamespace(torch_device=DEVICE), names[0], 16, extra=names[1])
    call["sink"] = torch.linspace(0, 9, 16)
    with idle_gpu("sm_100a") as loaded:
        start_deepseek_v4(*layouts)
        ready = set(loaded)
        v4_call(call)
    assert loaded == ready and log()[0].startswith("CUTE runs 1 layer: sparse MLA with 16 heads")
    assert torch.equal(v4_call(call), reference.sparse_mla(**call))


def test_deepseek_v41s_fused_kernel_is_left_to_sglang(log):
    start_deepseek_v4(KVLayout.V41, KVLayout.V41_FP4, dsv4_attn_backend="flashmla_mega")
    assert len(log()) == 1 and "leaves this model to SGLang: --dsv4-attn-backend" in log()[0]
