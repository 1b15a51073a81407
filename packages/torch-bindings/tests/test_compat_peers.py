"""Each compatibility module beside the library that it mirrors, on the same inputs.

A case takes either module. Caches are finite throughout, as some peers read past a length.
"""

from importlib import import_module

import pytest
import torch

from support.attention import FP8, FP8_LIMIT, FP8_LSE_LIMIT, LIMITS, LSE_LIMIT
from support.formulas import BF16, indexer_cache, ints, random, records_of

pytestmark = pytest.mark.gpu

HOPPER, BLACKWELL, BOTH = ("sm_90a",), ("sm_100a",), ("sm_90a", "sm_100a")
FA3 = "flash_attn_interface", "fa3_fwd_interface"
SGLANG_FA = "sglang.kernels.ops.attention.flash_attention", "sgl_kernel.flash_attn"
SGLANG_MLA = "sglang.kernels.ops.attention.flash_mla_interface", "sgl_kernel.flash_mla"
VLLM_FA, VLLM_MLA = ("vllm.vllm_flash_attn",), ("vllm.v1.attention.ops.flashmla",)
#: SGLang's build also takes FlashMLA's own decode calls, if their options are named.
FLASH_MLA = "flash_mla", "sgl_kernel.flash_mla"
CASES = []


def beside(module, peers, archs=BOTH, fp8=False):
    def register(case):
        name = f"{module}-{case.__name__}"
        CASES.append(pytest.param(case, module, peers, archs, fp8, id=name))
        return case

    return register


def qkv(device, queries, keys, **dtype):
    sizes = (queries, 8), (keys, 2), (keys, 2)
    return [random(device, *leading, heads, 128, **dtype) for leading, heads in sizes]


def table_of(device, batch, width):
    return torch.randperm(batch * width).int().view(batch, width).to(device)


@beside("flash_attn_3", FA3, HOPPER)
def dense(lib, device):
    """More queries than keys, so that some rows see none."""
    inputs = qkv(device, (2, 300), (2, 200))
    return lib.flash_attn_func(*inputs, None, True, softcap=3.0, return_attn_probs=True)


@beside("flash_attn_3", FA3, HOPPER, fp8=True)
def dense_fp8(lib, device):
    inputs, descales = qkv(device, (2, 130), (2, 300), dtype=FP8), torch.rand(3, 2, 2) + 0.5
    return lib.flash_attn_func(
        *inputs, None, False, None, *descales.to(device), return_attn_probs=True
    )


@beside("flash_attn_3", FA3, HOPPER)
def window_and_chunks(lib, device):
    options = {"window_size": (40, 0), "attention_chunk": 64, "return_attn_probs": True}
    return lib.flash_attn_func(*qkv(device, (2, 200), (2, 300)), **options)


@beside("flash_attn_3", FA3, HOPPER)
def ragged(lib, device):
    offsets = ints(device, 0, 150, 151, 200), ints(device, 0, 300, 470, 500)
    inputs = *qkv(device, (200,), (500,)), *offsets, 150, 300
    return lib.flash_attn_varlen_func(*inputs, causal=True, return_attn_probs=True)


@beside("flash_attn_3", FA3, HOPPER)
def append(lib, device):
    (q, k, v), (_, new_k, new_v) = qkv(device, (2, 3), (4, 256)), qkv(device, (1,), (2, 3))
    out, lse, *_ = lib.flash_attn_with_kvcache(
        q, k, v, new_k, new_v, cache_seqlens=ints(device, 200, 17), causal=True,
        cache_batch_idx=ints(device, 3, 1), cache_leftpad=ints(device, 5, 0),
        return_softmax_lse=True,
    )  # fmt: skip
    return out, lse, k.view(torch.int16), v.view(torch.int16)


@beside("flash_attn_3", FA3, HOPPER)
def absorbed(lib, device):
    q, qv = random(device, 2, 2, 16, 64), random(device, 2, 2, 16, 512)
    k, v = random(device, 2, 256, 1, 64), random(device, 2, 256, 1, 512)
    options = {"cache_seqlens": ints(device, 200, 17), "causal": True, "return_softmax_lse": True}
    return lib.flash_attn_with_kvcache(q, k, v, qv=qv, **options)[:2]


@beside("flash_attn_3", FA3, HOPPER)
@beside("flash_attn_4", ("flash_attn.cute",))
def gradients(lib, device):
    inputs = [x.requires_grad_() for x in qkv(device, (2, 200), (2, 300))]
    result = lib.flash_attn_func(*inputs, causal=True)
    out = result[0] if isinstance(result, tuple) else result
    found = torch.autograd.grad(out, inputs, random(device, *out.shape))
    return [torch.cat([x.flatten() for x in found])]


@beside("flash_attn_4", ("flash_attn.cute",))
def window_and_sink(lib, device):
    options = {"window_size": (40, 3), "learnable_sink": random(device, 8) + 2, "return_lse": True}
    return lib.flash_attn_func(*qkv(device, (2, 300), (2, 200)), **options)


@beside("flash_attn_4", ("flash_attn.cute",))
def ragged_4(lib, device):
    offsets = ints(device, 0, 150, 151, 200), ints(device, 0, 300, 470, 500)
    inputs = *qkv(device, (200,), (500,)), None, *offsets, 150, 300
    return lib.flash_attn_varlen_func(*inputs, causal=True, return_lse=True)


@beside("flash_attn_4", ("flash_attn.cute",), BLACKWELL)
def gathered(lib, device):
    q, qv = random(device, 2, 2, 128, 64), random(device, 2, 2, 128, 512)
    k, v = random(device, 2, 256, 1, 64), random(device, 2, 256, 1, 512)
    indices = torch.randint(-1, 256, (2, 2, 128)).int().to(device)
    return lib.flash_attn_func(q, k, v, qv, indices, causal=True, return_lse=True)


@beside("vllm", VLLM_FA, HOPPER)
def paged_with_a_sink(lib, device):
    return lib.flash_attn_varlen_func(
        *qkv(device, (200,), (24, 16)), 199, ints(device, 0, 199, 200), 192,
        seqused_k=ints(device, 190, 33), block_table=table_of(device, 2, 12), causal=True,
        s_aux=random(device, 8) + 2, fa_version=3, return_softmax_lse=True,
    )  # fmt: skip


@beside("sglang", SGLANG_FA, HOPPER)
def pages_of_one_key(lib, device):
    return lib.flash_attn_with_kvcache(
        *qkv(device, (100,), (400, 1)), cu_seqlens_q=ints(device, 0, 99, 100), max_seqlen_q=99,
        cache_seqlens=ints(device, 190, 33), page_table=table_of(device, 2, 200), causal=True,
        sinks=random(device, 8) + 2, return_softmax_lse=True,
    )[:2]  # fmt: skip


def latent(device, tokens=2, **dtype):
    """The last request has no keys."""
    q, cache = random(device, 3, tokens, 16, 576, **dtype), random(device, 12, 64, 1, 576, **dtype)
    return q, cache, table_of(device, 3, 4), ints(device, 250, 70, 0)


@beside("flash_mla", FLASH_MLA, HOPPER)
@beside("sglang", SGLANG_MLA, HOPPER)
@beside("vllm", VLLM_MLA, HOPPER)
def decode(lib, device):
    return lib.flash_mla_with_kvcache(*latent(device), 512, *lib.get_mla_metadata(), causal=True)


@beside("sglang", SGLANG_MLA, HOPPER, fp8=True)
def decode_fp8(lib, device):
    q, cache, table, _ = latent(device, dtype=FP8)
    lengths = ints(device, 250, 70, 2)
    descales = [torch.tensor([x]).to(device) for x in (0.75, 1.5)]
    plan = lib.get_mla_metadata(lengths, 32, 1, is_fp8_kvcache=True)
    return lib.flash_mla_with_kvcache(q, cache, table, lengths, 512, *plan, None, True, *descales)


@beside("flash_mla", FLASH_MLA)
@beside("sglang", SGLANG_MLA)
@beside("vllm", VLLM_MLA)
def sparse_decode(lib, device):
    """FlashMLA rounds scales that are no powers of two."""
    q, cache = random(device, 3, 2, 64, 576), records_of(device, 8, powers_of_two=True)[0].view(FP8)
    indices = torch.randint(-1, 512, (3, 2, 128)).int().to(device)
    indices[1] = -1
    return lib.flash_mla_with_kvcache(
        q, cache, None, None, 512, *lib.get_mla_metadata(), is_fp8_kvcache=True, indices=indices,
        attn_sink=random(device, 64).float() + 5,
    )  # fmt: skip


@beside("flash_mla", ("flash_mla",))
@beside("sglang", SGLANG_MLA)
@beside("vllm", VLLM_MLA)
def sparse_prefill(lib, device):
    q, kv = random(device, 4, 64, 576), random(device, 500, 1, 576)
    indices = torch.randint(-1, 510, (4, 1, 128)).int().to(device)
    indices[1] = -1
    sink, counts = random(device, 64).float() + 5, ints(device, 128, 128, 128, 9)
    return lib.flash_mla_sparse_fwd(q, kv, indices, 0.05, 512, sink, counts)


def sms(device):
    return torch.cuda.get_device_properties(device).multi_processor_count


@beside("deep_gemm", ("deep_gemm",), HOPPER)
def schedule(lib, device):
    lengths = torch.randint(1, 20_000, (70, 1)).int().to(device)
    return [lib.get_paged_mqa_logits_metadata(lengths, 64, sms(device))]


@beside("deep_gemm", ("deep_gemm",))
def paged_logits(lib, device):
    q, weights = random(device, 2, 2, 64, 128, dtype=FP8), random(device, 4, 64).float()
    cache, lengths = indexer_cache(device, 16)[0], ints(device, [499, 500], [69, 70])
    plan = lib.get_paged_mqa_logits_metadata(lengths, 64, sms(device))
    logits = lib.fp8_paged_mqa_logits(q, cache, weights, lengths, table_of(device, 2, 8), plan, 512)
    return [logits.where(torch.arange(512, device=device) < lengths.view(4, 1), 0)]


@beside("deep_gemm", ("deep_gemm",))
def ragged_logits(lib, device):
    q, weights = random(device, 128, 64, 128, dtype=FP8), random(device, 128, 64).float()
    kv = random(device, 512, 128, dtype=FP8), torch.rand(512).to(device)
    starts = torch.arange(128, dtype=torch.int32, device=device)
    return [lib.fp8_mqa_logits(q, kv, weights, starts, starts + 300, True)]


@beside("vllm", ("vllm.utils.deep_gemm",), HOPPER)
def shifted_logits(lib, device):
    q, weights = random(device, 128, 64, 128, dtype=FP8), random(device, 128, 64).float()
    kv = random(device, 512, 128, dtype=FP8), torch.rand(512).to(device)
    starts = torch.arange(128, dtype=torch.int32, device=device)
    return [lib.fp8_fp4_mqa_logits((q, None), kv, weights, starts, starts + 300, 300)]


def workspace(device):
    return torch.zeros(128 << 20, dtype=torch.uint8, device=device)


@beside("flashinfer", ("flashinfer",))
def ragged_plan(lib, device):
    wrapper = lib.BatchPrefillWithRaggedKVCacheWrapper(workspace(device))
    offsets = ints(device, 0, 150, 151, 200), ints(device, 0, 300, 400, 500)
    wrapper.plan(*offsets, 8, 2, 128, causal=True, window_left=40, q_data_type=BF16)
    return wrapper.run(*qkv(device, (200,), (500,)), return_lse=True)


@beside("flashinfer", ("flashinfer",))
def paged_plan(lib, device):
    wrapper = lib.BatchPrefillWithPagedKVCacheWrapper(workspace(device))
    q, k, v = qkv(device, (100,), (15, 16))
    pages = ints(device, 0, 12, 15), table_of(device, 1, 15)[0], ints(device, 16, 1)
    wrapper.plan(ints(device, 0, 99, 100), *pages, 8, 2, 128, 16, causal=True, q_data_type=BF16)
    return wrapper.run(q, (k, v), return_lse=True)


@beside("flashinfer", ("flashinfer",))
def latent_plan(lib, device):
    wrapper = lib.BatchMLAPagedAttentionWrapper(workspace(device))
    q, cache, *_ = latent(device, 1)
    pages = ints(device, 0, 4, 6), table_of(device, 1, 6)[0], ints(device, 250, 70)
    wrapper.plan(ints(device, 0, 2, 3), *pages, 16, 512, 64, 64, True, 0.05, BF16, BF16)
    return wrapper.run(*q[:, 0].split(512, -1), *cache[:, :, 0].split(512, -1), return_lse=True)


@beside("flashinfer", ("flashinfer.decode",), BLACKWELL)
def latent_in_one_call(lib, device):
    q, cache, table, _ = latent(device)
    return lib.trtllm_batch_decode_with_kv_cache_mla(
        q, cache[:, :, 0], workspace(device), 128, 512, 64, table, ints(device, 250, 70, 2), 250,
        bmm1_scale=0.05, backend="trtllm-gen", return_lse=True,
    )  # fmt: skip


@beside("flashinfer", ("flashinfer.cute_dsl.attention",), BLACKWELL)
def prefill_in_the_dsl(lib, device):
    wrapper = lib.BatchPrefillCuteDSLWrapper(workspace(device))
    offsets = ints(device, 0, 150, 200), ints(device, 0, 300, 500)
    wrapper.plan(*offsets, 8, 2, 128, q_data_type=BF16, kv_data_type=BF16)
    return wrapper.run(*qkv(device, (200,), (500,)), return_lse=True)


@beside("flashinfer", ("flashinfer.cute_dsl.attention",), BLACKWELL)
def latent_in_the_dsl(lib, device):
    wrapper = lib.BatchMLADecodeCuteDSLWrapper(workspace(device))
    _, cache, table, _ = latent(device)
    wrapper.plan(page_size=64)
    q, lengths = random(device, 3, 2, 128, 576), ints(device, 250, 70, 2)
    return [wrapper.run(q, cache[:, :, 0], table, lengths, 250, 0.05, 0.5)]


def first_importable(names):
    reasons = []
    for name in names:
        try:
            return import_module(name)
        except (ImportError, OSError) as error:
            reasons.append(f"{name}: {error}")
    pytest.skip(f"needs {'; or '.join(reasons)}")


def assert_alike(ours, theirs, fp8, is_lse):
    """Each may be as far from the truth as the limits allow."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if not ours.is_floating_point():
        assert ours.equal(theirs)
    elif is_lse:
        limits = {name: 2 * x for name, x in (FP8_LSE_LIMIT if fp8 else LSE_LIMIT).items()}
        torch.testing.assert_close(ours, theirs, **limits)
    else:
        finite = theirs.isfinite()
        assert ours[~finite].equal(theirs[~finite])
        limit = FP8_LIMIT if fp8 else LIMITS.get(ours.dtype, 1e-3)
        ours, theirs = ours[finite].double(), theirs[finite].double()
        assert (ours - theirs).norm() <= 2 * limit * theirs.norm()


@pytest.mark.parametrize(("case", "module", "peers", "archs", "fp8"), CASES)
def test_the_peer_agrees(target, case, module, peers, archs, fp8):
    if target.arch not in archs:
        pytest.skip(f"the peer has no such kernel for {target.arch}")
    peer = first_importable(peers)
    torch.manual_seed(0)
    try:
        theirs = case(peer, target.torch_device)
    except RuntimeError as error:
        if "build does not support" not in str(error):  # FlashAttention-3 can be built in part
            raise
        pytest.skip(str(error))
    torch.manual_seed(0)
    ours = case(import_module(f"cute_attention.compat.{module}"), target.torch_device)
    for index, (x, y) in enumerate(zip(ours, theirs, strict=True)):
        assert_alike(x, y, fp8, is_lse=index > 0)
