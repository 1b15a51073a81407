"""What the integration makes of models' masks and arguments, in float32 on the CPU."""

import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    CompileConfig,
    DynamicCache,
    StaticCache,
    masking_utils,
)

from cute_attention.integrations import _layer
from cute_attention.integrations.transformers import register
from cute_attention.integrations._band_mask import BandMask
from cute_attention.integrations._masks import make_mask
from support.models import FAMILIES, generate, make_models, make_packed, make_prompts, worst_error

LIMIT = 1e-4
LENGTHS = [21, 13, 1]
ROWS = [[11, 1, 9], [3, 18, 0]]
every_family = pytest.mark.parametrize("family", FAMILIES)


def assert_same(ours, eager, inputs, **options):
    result, expected = (model(**inputs, **options)[0] for model in (ours, eager))
    mask = inputs.get("attention_mask")
    real = mask.bool() if mask is not None and mask.dim() == 2 else slice(None)
    assert result.isfinite().all()
    assert worst_error(result[real], expected[real]) < LIMIT


def assert_generates_the_same(ours, eager, prompts, steps=6, **options):
    (tokens, logits), expected = (generate(x, prompts, steps, **options) for x in (ours, eager))
    assert torch.equal(tokens, expected[0])
    assert worst_error(logits, expected[1]) < LIMIT


@pytest.fixture
def calls(monkeypatch):
    """The options that `attention` got, less those that are None."""
    seen, real = [], _layer.attention

    def record(*tensors, **options):
        seen.append({name: x for name, x in options.items() if x is not None})
        return real(*tensors, **options)

    monkeypatch.setattr(_layer, "attention", record)
    return seen


@every_family
def test_logits(family):
    models = make_models(family)
    assert_same(*models, {"input_ids": make_prompts([21, 21])["input_ids"]})
    for side in ("left", "right"):
        assert_same(*models, make_prompts(LENGTHS, side=side))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", [*FAMILIES, "mistral", "deepseek_v32"])
def test_generate(family, cache):
    models = make_models(family)
    for lengths in (LENGTHS, [5, 3]):  # past the window from the start, and growing past it
        assert_generates_the_same(*models, make_prompts(lengths), cache_implementation=cache)


def test_chunked_attention():
    assert_generates_the_same(*make_models("llama4_text"), make_prompts(LENGTHS))


@every_family
@pytest.mark.parametrize("static", [False, True])
def test_prefill_in_chunks_without_a_mask(family, static):
    ours, eager = make_models(family)
    ids = make_prompts([21, 21])["input_ids"]
    cache = StaticCache(ours.config, 40) if static else DynamicCache(config=ours.config)
    with torch.no_grad():
        parts = [ours(x, past_key_values=cache).logits for x in ids.split([3, 1, 9, 1, 7], 1)]
    assert worst_error(torch.cat(parts, 1), eager(ids).logits) < LIMIT


@every_family
def test_packed_sequences(family, calls):
    ours, eager = make_models(family)
    inputs = make_packed(ROWS)
    pieces = inputs["input_ids"].flatten().split([n for row in ROWS for n in row if n])
    apart = torch.cat([eager(x[None]).logits[0] for x in pieces]).unflatten(0, (2, -1))
    offsets = torch.tensor([0, 11, 12, 21, 24, 42])
    told = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    for options in ({"use_cache": False}, {"use_cache": True}, told):
        assert worst_error(ours(**inputs, **options).logits, apart) < LIMIT
    assert [call["cu_seqlens_q"].tolist() for call in calls] == [offsets.tolist()] * 6


def test_usual_masks_cost_nothing_in_the_layers(calls):
    ours, _ = make_models("llama")
    generate(ours, make_prompts([5, 5]), 2)
    assert [set(call) for call in calls] == [{"scale", "causal"}] * 4
    calls.clear()
    generate(ours, make_prompts([5, 2]), 2, cache_implementation="static")
    assert [set(call) for call in calls] == [{"scale", "causal", "seqstart_k", "seqused_k"}] * 4
    assert [call["seqused_k"].tolist() for call in calls[::2]] == [[5, 5], [6, 6]]
    assert calls[2]["seqstart_k"] is calls[3]["seqstart_k"]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_masks_with_holes(family):
    prompts = make_prompts(LENGTHS)
    prompts["attention_mask"][:2, 14:17] = 0
    assert_same(*make_models(family), prompts)
    assert_generates_the_same(*make_models(family), prompts, cache_implementation="static")


@pytest.mark.parametrize("shape", [(2, 1, 9, 9), (1, 4, 9, 9), (2, 1, 1, 9)])
def test_a_users_4d_mask(shape):
    ours, eager = make_models("gemma2")
    ids, bias = make_prompts([9, 9])["input_ids"], torch.randn(shape)
    hidden = (bias < 0) & (torch.arange(9) > 0)
    lowest = torch.finfo(torch.float32).min
    assert_same(ours, eager, {"input_ids": ids, "attention_mask": bias.masked_fill(hidden, lowest)})
    expected = eager(ids, attention_mask=hidden * lowest).logits
    assert worst_error(ours(ids, attention_mask=~hidden).logits, expected) < LIMIT


def test_the_lowest_float_hides_a_key_as_false_does():
    ours, ids = make_models("llama")[0], make_prompts([9])["input_ids"]
    hidden = torch.ones(1, 1, 9, 9, dtype=torch.bool).triu(-2)  # the first rows see nothing
    expected = ours(ids, attention_mask=~hidden).logits
    for dtype in (torch.float16, torch.float32):
        result = ours(ids, attention_mask=hidden * torch.finfo(dtype).min).logits
        assert worst_error(result, expected) < LIMIT


@pytest.mark.parametrize(
    "addition",
    [
        {"block_sequence_ids": torch.tensor([[-1, 0, 0, 0, -1, -1]])},
        {"and_mask_function": lambda batch, head, query, key: (query - key) % 2 == 0},
        {"or_mask_function": lambda batch, head, query, key: key < 3},
    ],
)
def test_other_patterns_become_tensors(addition):
    given = torch.zeros(1, 6, 64), None, None
    mask, expected = (
        masking_utils.create_causal_mask(x.config, *given, **addition) for x in make_models("llama")
    )
    assert torch.equal(mask, expected == 0)


def test_a_pattern_that_is_new_to_us_becomes_a_tensor():
    function = masking_utils.and_masks(masking_utils.causal_mask_function, lambda *at: at[3] != 1)
    mask = make_mask(batch_size=1, q_length=3, kv_length=3, mask_function=function)
    assert mask.int().tolist() == [[[[1, 0, 0], [1, 0, 0], [1, 0, 1]]]]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_packed_sequences_without_causality(family):
    """Only later versions of transformers keep them apart."""
    models = make_models(family, is_causal=False)
    assert_same(*models, make_packed(ROWS), use_cache=False)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_encoders(family, side, calls):
    models = make_models(family, kind=AutoModel, local_attention=6)
    for lengths in (LENGTHS, [21, 21]):
        assert_same(*models, make_prompts(lengths, side=side))
    assert not any("variant" in call for call in calls)


def test_cross_attention():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.15}
    tokens = {"decoder_start_token_id": 1, "forced_eos_token_id": None}
    models = make_models("bart", kind=AutoModelForSeq2SeqLM, **sizes, **tokens)
    assert_generates_the_same(*models, make_prompts(LENGTHS, side="right"))


def test_a_model_that_makes_no_mask():
    models = make_models("dinov2", kind=AutoModel, image_size=28, patch_size=7)
    assert_same(*models, {"pixel_values": torch.randn(2, 3, 28, 28)})


def test_beam_search():
    assert_generates_the_same(*make_models("gemma2"), make_prompts(LENGTHS), num_beams=2)


def test_compiles_as_one_graph():
    ours, eager = make_models("gemma2")
    torch._dynamo.reset()
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    with torch.no_grad():
        assert_same(compiled, eager, make_prompts(LENGTHS))
        assert_same(compiled, eager, make_packed(ROWS), use_cache=False)
        holes = make_prompts(LENGTHS)
        holes["attention_mask"][0, 5] = 0
        with pytest.raises(RuntimeError, match="padding only at the start and the end"):
            compiled(**holes)
        with pytest.raises(RuntimeError, match="need cu_seq_lens_q"):
            compiled(**make_packed(ROWS), use_cache=True)


def test_generate_compiles_its_decode_step_once():
    ours, eager = make_models("llama")
    graphs = []
    torch._dynamo.reset()
    config = CompileConfig(fullgraph=True, mode=None, backend=lambda g, _: graphs.append(g) or g)
    config._compile_all_devices = True
    prompts, options = make_prompts(LENGTHS), {"cache_implementation": "static"}
    _, logits = generate(ours, prompts, 5, compile_config=config, **options)
    assert worst_error(logits, generate(eager, prompts, 5, **options)[1]) < LIMIT
    assert len(graphs) == 1


@every_family
def test_gradients(family):
    models = make_models(family)
    padded = make_prompts(LENGTHS, side="right")
    real = padded["attention_mask"].bool()
    packed = make_packed([LENGTHS]) | {"input_ids": padded["input_ids"][real][None]}
    models[0].train()(**packed).logits.sin().sum().backward()
    for model in (*models, models[1]):
        model.train()(**padded).logits[real].sin().sum().backward()
    for ours, eager in zip(*(model.parameters() for model in models), strict=True):
        assert (ours.grad - eager.grad).norm() <= 10 * LIMIT * eager.grad.norm()


def test_a_missing_gradient_is_an_error_only_when_it_is_needed(monkeypatch):
    def forward_only(q, *tensors, real=_layer.attention, **options):
        if torch.is_grad_enabled():
            raise NotImplementedError("no backward pass")
        return real(q, *tensors, **options)

    monkeypatch.setattr(_layer, "attention", forward_only)
    (ours, eager), prompts = make_models("gpt_oss"), make_prompts(LENGTHS)
    assert_same(ours, eager, prompts)
    logits = ours(**prompts).logits
    with pytest.raises(NotImplementedError, match="no backward pass"):
        logits.sum().backward()
    with pytest.raises(NotImplementedError, match="no backward pass"):
        ours.train()(**prompts)


def test_autocast():
    (ours, eager), prompts = make_models("llama"), make_prompts([21, 21])
    with torch.autocast("cpu", torch.bfloat16):
        logits = ours(**prompts).logits
    assert worst_error(logits, eager(**prompts).logits) < 0.1


def test_a_band_moves_with_its_layer():
    band = Band({"causal": True, "seqstart_k": torch.zeros(2)}, 5, torch.zeros(3)).to("meta")
    assert band.options["seqstart_k"].is_meta and band.offsets.is_meta
    assert (band.options["causal"], band.keys) == (True, 5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"output_attentions": True}, NotImplementedError, "output_attentions"),
        ({"position_bias": torch.zeros(1)}, NotImplementedError, "position_bias"),
        ({"indices": torch.zeros(3, 21, 2).int()}, NotImplementedError, "indices"),
        ({"cu_seq_lens_q": torch.tensor([0, 63])}, NotImplementedError, "without padding"),
        ({"attention_mask": torch.ones(3, 1, 21, 20)}, ValueError, "broadcast"),
        ({"attention_mask": torch.ones(3, 1, 21, 21).long()}, TypeError, "bool or floating"),
    ],
)
def test_what_cannot_be_honoured_raises(options, error, message):
    with pytest.raises(error, match=message):
        make_models("llama")[0](**make_prompts(LENGTHS) | options)


def test_dropout_raises_in_training_only():
    (ours, eager), prompts = make_models("llama", attention_dropout=0.1), make_prompts([4])
    assert_same(ours, eager, prompts)
    with pytest.raises(NotImplementedError, match="dropout must be 0"):
        ours.train()(**prompts)


def test_pretrained_distilgpt2():
    register()
    name = "distilbert/distilgpt2"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        eager = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    ours = AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="cute", local_files_only=True
    )
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["The capital of France is the city of", "Attention is"]
    prompts = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    assert_same(ours, eager, prompts)
    for cache in ("dynamic", "static"):
        assert_generates_the_same(ours, eager, prompts, cache_implementation=cache)
