"""vLLM generates through our backend, and matches transformers.

Without a GPU, the calls run the reference; those of tests that take `target`, the simulator.
"""

from unittest import mock

import pytest
import torch
from checkpoints import TOP_K, checkpoint, checkpoint_with_mtp
from generation import ACCEPTED_MTP, engine, generate, our_log, prompts_of, serve_a_mix
from oracle import GAPS, Rounding, assert_like_transformers, expected_logprobs
from transformers import AutoTokenizer
from vllm.utils import deep_gemm
from vllm.v1.attention.backends.mla import indexer as vllm_indexer
from vllm_environment import ON_GPU

from cute_attention import mqa_logits
from cute_attention.compat import deep_gemm as our_deep_gemm
from cute_attention.integrations.vllm import indexer, indexer_steps, mla, sparse

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def short_prefills(monkeypatch):
    """Latent layers then expand the keys of more than 8 query tokens."""
    monkeypatch.setattr(mla, "_MOST_ABSORBED_TOKENS_OF_FEW_HEADS", 8)
    monkeypatch.setattr(sparse, "_MOST_ABSORBED_TOKENS", 8)


def test_smollm2_gives_the_tokens_of_transformers():
    try:
        tokenizer = AutoTokenizer.from_pretrained(SMOL)
    except OSError as error:
        pytest.skip(f"cannot download {SMOL}: {error}")
    questions = "What is the capital of France?", "Count from one to five."
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    with our_log() as log, engine(SMOL) as llm:
        results = generate(llm, prompts, steps=8)
    assert log[0] == "CUTE runs 30 layers: GQA with 9/3 heads of dim 64."
    assert "Paris" in tokenizer.decode(results[0].tokens)
    for result in results:
        assert result.tokens == expected_logprobs(SMOL, result).argmax(-1).tolist()
    assert_like_transformers(SMOL, results, GAPS["bfloat16"])


LAYERS = {
    "window-and-cap": "1 layer: GQA with 4/2 heads of dim 64, a window of 24, SoftCap",
    "alibi": "2 layers: GQA with 2/2 heads of dim 64, Alibi",
    "mla": "2 layers: MLA with 4 heads, prefill at dim 192/128",
    "mla-256": "2 layers: MLA with 4 heads, prefill at dim 128/128",
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_mixed_load(name, short_prefills):
    dtype = "bfloat16" if name == "window-and-cap" else "float16"  # vLLM's rule for Gemma 2
    with our_log() as log, engine(checkpoint(name), dtype=dtype) as llm:
        results = serve_a_mix(llm)
    assert f"CUTE runs {LAYERS[name]}." in log
    assert_like_transformers(checkpoint(name), results, GAPS[dtype])


def set_scales(llm, **scales):
    """As a calibrated checkpoint would. Powers of two change no rounding, if they are undone."""
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    for layer in layers.values():
        for name, values in scales.items():
            getattr(layer, f"_{name}_scale").resize_(len(values)).copy_(torch.tensor(values))
            setattr(layer, f"_{name}_scale_float", max(values))


E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP8_CASES = {
    "fp8-queries": ("gqa", "fp8", Rounding(E4M3, queries=True), {"k": [0.25], "v": [2.0]}),
    "scales-by-head": ("gqa", "fp8_e5m2", Rounding(E5M2), {"k": [0.25, 2.0], "v": [4.0, 0.5]}),
    "latent": ("mla", "fp8", Rounding(E4M3), {"k": [0.25]}),
}


@pytest.mark.parametrize("case", FP8_CASES)
def test_fp8_caches(case):
    name, cache, rounding, scales = FP8_CASES[case]
    options = {"dtype": "bfloat16", "kv_cache_dtype": cache, "enforce_eager": True}
    with our_log() as log, engine(checkpoint(name), **options) as llm:
        set_scales(llm, q=[0.5], **scales)
        results = serve_a_mix(llm)
    assert f"an {cache} cache" in log[0] and ("FP8 queries" in log[0]) == rounding.queries
    assert_like_transformers(checkpoint(name), results, GAPS["fp8"], rounding)


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_sparse_attention_and_its_indexer(cache, short_prefills, own_indexer):
    options = {"dtype": "bfloat16", "kv_cache_dtype": cache, "block_size": 64}
    with our_log() as log, engine(checkpoint("sparse"), **options) as llm:
        results = serve_a_mix(llm, longest=TOP_K + 70)
    assert ("an fp8_ds_mla cache" in log[0]) == (cache == "fp8")
    assert log[1] == "CUTE runs the indexer's logits and top-k."
    assert_like_transformers(checkpoint("sparse"), results, GAPS["fp8"])


@pytest.mark.parametrize("builders", ["ours", pytest.param("vllm", marks=pytest.mark.full)])
def test_long_prompts_in_one_step(builders, own_indexer, monkeypatch):
    """Ours gather their keys in two groups, and score each group's tokens in several calls."""
    monkeypatch.setattr(indexer_steps, "_LOGIT_BYTES", 1 << 15)
    monkeypatch.setattr(indexer_steps, "mqa_logits", logits := mock.Mock(wraps=mqa_logits))
    if builders == "vllm":
        monkeypatch.setattr(sparse, "_ROUTED_LAYER", None)
    sizes = {"block_size": 64, "max_model_len": 256, "max_num_batched_tokens": 400}
    with our_log() as log, engine(checkpoint("sparse"), dtype="bfloat16", **sizes) as llm:
        logits.reset_mock()
        results = generate(llm, prompts_of(TOP_K + 90, 5, TOP_K + 40), steps=2)
    assert log[1].endswith("and top-k." if builders == "ours" else "stays vLLM's.")
    if builders == "ours" and not ON_GPU:  # there the first request may start alone
        assert [len(call.args[0]) for call in logits.call_args_list[:5]] == [97, 76, 75, 75, 68]
    assert_like_transformers(checkpoint("sparse"), results, GAPS["fp8"])


@pytest.fixture
def blackwells_indexer(monkeypatch):
    """vLLM then writes UE8M0 scales, asks for bf16 logits, and gives each token a row."""
    stock = deep_gemm.mqa_logits_use_mx_scales
    indexer.rebind("mqa_logits_use_mx_scales", lambda: True)
    monkeypatch.setattr(vllm_indexer, "_supports_varlen_paged_mqa_logits", lambda: True)
    yield
    indexer.rebind("mqa_logits_use_mx_scales", stock)


@pytest.mark.full
@pytest.mark.skipif(ON_GPU, reason="there the GPU decides the formats")
@pytest.mark.usefixtures("blackwells_indexer", "short_prefills")
def test_the_indexer_with_blackwells_formats(monkeypatch):
    paged = mock.Mock(wraps=our_deep_gemm.paged_mqa_logits)
    monkeypatch.setattr(our_deep_gemm, "paged_mqa_logits", paged)
    options = {"dtype": "bfloat16", "block_size": 64, "speculative_config": ACCEPTED_MTP}
    with our_log() as log, engine(checkpoint_with_mtp("sparse"), **options) as llm:
        results = generate(llm, prompts_of(5, TOP_K + 10), steps=7)
    assert log[1].startswith("CUTE runs the indexer's logits")
    last = paged.call_args.kwargs
    assert (last["scale_format"], last["out"].dtype) == ("ue8m0", torch.bfloat16)
    assert any(x.kwargs["requests"].diff().eq(0).any() for x in paged.call_args_list)
    assert_like_transformers(checkpoint("sparse"), results, GAPS["fp8"])


@pytest.mark.full
@pytest.mark.skipif(ON_GPU, reason="there the GPU decides the formats")
@pytest.mark.usefixtures("blackwells_indexer", "own_indexer", "short_prefills")
def test_our_own_indexer_with_blackwells_formats(monkeypatch):
    paged = mock.Mock(wraps=indexer_steps.paged_mqa_logits)
    monkeypatch.setattr(indexer_steps, "paged_mqa_logits", paged)
    with engine(checkpoint("sparse"), dtype="bfloat16", block_size=64) as llm:
        results = generate(llm, prompts_of(5, TOP_K + 70))
    last = paged.call_args.kwargs
    assert (last["scale_format"], last["out"].dtype) == ("ue8m0", torch.bfloat16)
    assert_like_transformers(checkpoint("sparse"), results, GAPS["fp8"])


def test_a_draft_model():
    model = checkpoint("gqa")
    drafts = {"method": "draft_model", "model": model, "num_speculative_tokens": 3}
    with our_log() as log, engine(model, speculative_config=drafts, disable_log_stats=False) as llm:
        results = generate(llm, prompts_of(5, 60, 17), steps=9)
        counts = {x.name: getattr(x, "value", None) for x in llm.get_metrics()}
    assert log[0].startswith("CUTE runs 4 layers")
    assert_like_transformers(model, results, GAPS["float16"])
    # The draft is the model itself, so nearly all that it proposes is accepted, if it is right.
    proposed = counts["vllm:spec_decode_num_draft_tokens"]
    assert counts["vllm:spec_decode_num_accepted_tokens"] > 0.8 * proposed > 0


@pytest.mark.parametrize("name", ["mla", pytest.param("sparse", marks=pytest.mark.full)])
def test_multi_token_prediction(name):
    dtype, gap = ("float16", "float16") if name == "mla" else ("bfloat16", "fp8")
    options = {"dtype": dtype, "block_size": 64, "speculative_config": ACCEPTED_MTP}
    with our_log() as log, engine(checkpoint_with_mtp(name), **options) as llm:
        results = generate(llm, prompts_of(5, TOP_K + 10), steps=7)
    assert log[0].startswith("CUTE runs 3 layers")
    assert_like_transformers(checkpoint(name), results, GAPS[gap])


@pytest.mark.arch("sm_100a")
@pytest.mark.parametrize("name", ["gqa", "mla"])
def test_on_blackwell_kernels(name, target, short_prefills):
    with engine(checkpoint(name)) as llm:
        results = generate(llm, prompts_of(5, 60), steps=3)
    assert_like_transformers(checkpoint(name), results, GAPS["float16"])
