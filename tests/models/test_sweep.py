"""Every model type of transformers, tiny and random, equals eager attention or is refused by name.

A sample runs by default, and all of them with `--full`: `nox -s sweep`.
"""

import copy
import json
import types
from contextlib import suppress

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

import cute_attention
import cute_core
import triton_paged_metadata
from cute_attention.integrations import _layer
from cute_attention.integrations.transformers import register
from cute_core import CompileError
from cute_core.operation import forget_plans
from cute_core.runtime.gpus import Device
from cute_core.runtime.hook import hooked
from support.tiny_models import TOKENS, build, model_types, takes, tiny_model, with_image

pytestmark = pytest.mark.filterwarnings("ignore")

LIMIT = 2e-4
SAMPLE = [
    *("bloom", "mpt", "mpnet", "gpt_neo"),  # they compute attention themselves
    *("deepseek_v4", "doge", "siglip2_vision_model"),  # they compute with their masks
    *("bert", "t5", "t5gemma2", "whisper", "mimo_v2_flash", "zamba2"),
    *("mistral3", "mllama", "paligemma", "qwen2_5_vl"),  # with an image
]
#: They must not refuse the text's `cu_seq_lens_q`, as a model with several stacks does.
TAKE_OFFSETS = "bert", "llama", "mimo_v2_flash", "mistral3", "mllama", "paligemma", "qwen2_5_vl"
#: They pass something that the kernels lack.
REFUSED = ("minimax_m3", "inkling2")
#: Without an `attention_mask` they make no mask, so `eager`, unlike `sdpa`, is not causal for them.
FORGETFUL = "blt_global_transformer", "kyutai_speech_to_text", "moshi"

PLACE = torch.arange(TOKENS)
MASKS = {
    "ones": torch.ones(2, TOKENS, dtype=torch.bool),
    "left padding": torch.tensor([[0], [3]]) <= PLACE,
    "right padding": torch.tensor([[TOKENS - 1], [TOKENS - 3]]) > PLACE,
    "holes": (torch.tensor([[4], [8]]) != PLACE) & (PLACE != 9),
}
POSITIONS = torch.cat([torch.arange(6), torch.arange(TOKENS - 6)])[None]


def as_documented(eager, keeps_apart, is_boolean):
    """A model's own eager attention, with the differences that we mean to have.

    A query gets zeros if its mask hides every key: by -inf, or as bools would.
    """

    def attend(module, query, key, value, attention_mask=None, **given):
        model_type = getattr(getattr(module, "config", None), "model_type", None)
        queries, keys, positions = query.shape[2], key.shape[2], given.get("position_ids")
        lowest = -65000 if is_boolean(attention_mask) else -torch.inf
        if attention_mask is None and model_type in FORGETFUL:
            attention_mask = torch.full((1, 1, queries, keys), -1e30).triu(1 + keys - queries)
        is_told = model_type == "modernbert" or (
            positions is not None and torch.equal(positions, POSITIONS)
        )
        if keeps_apart and is_told and queries == keys == TOKENS:
            sequence = (POSITIONS[0] == 0).cumsum(0)
            apart = torch.where(sequence[:, None] == sequence, 0, -1e30)[None, None]
            attention_mask = apart if attention_mask is None else attention_mask + apart
        if attention_mask is None:
            return eager(module, query, key, value, attention_mask, **given)
        sees_nothing = (attention_mask <= lowest).all(-1, keepdim=True)
        finite = attention_mask.masked_fill(sees_nothing, 0)
        out, weights = eager(module, query, key, value, finite, **given)
        return out.masked_fill(sees_nothing.transpose(1, 2), 0), weights

    return attend


def numbers(output):
    """All of an output's floats, but attention weights."""
    if isinstance(output, dict):
        output = [x for name, x in output.items() if "attentions" not in name]
    if isinstance(output, (tuple, list)):
        return [x for item in output for x in numbers(item)]
    return [output] if isinstance(output, torch.Tensor) and output.is_floating_point() else []


def forward(inputs):
    return lambda model: numbers(model(**copy.deepcopy(inputs)))  # some models write to them


def generation(inputs, **options):
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    prompt = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}

    def run(model):
        start = {"decoder_start_token_id": 1} if model.config.is_encoder_decoder else {}
        return list(model.generate(**copy.deepcopy(prompt), **options, **start).logits)

    return run


def gradient(inputs):
    def run(model):
        with torch.enable_grad():
            outputs = forward(inputs)(model)
            loss = sum((x.nan_to_num(0, 0, 0) * torch.randn(x.shape)).sum() for x in outputs)
            weights = [x for x in model.parameters() if x.requires_grad]
            found = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
        return [torch.cat([x.flatten() for x in found])]

    return run


def with_offsets(inputs, model):
    """Each row of the text is one sequence, so they should change nothing."""
    batch, tokens = inputs.get("decoder_input_ids", inputs.get("input_ids")).shape[:2]
    offsets = torch.arange(batch + 1, dtype=torch.int32) * tokens
    no_cache = {"use_cache": False} if takes(model, "use_cache") else {}
    return inputs | no_cache | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}


def cases_for(model, inputs):
    cases = {"no mask": forward(inputs)}
    is_text = "input_ids" in inputs
    padded = {}
    if takes(model, "attention_mask") and (is_text or "inputs_embeds" in inputs):
        padded = {name: inputs | {"attention_mask": x.long()} for name, x in MASKS.items()}
    elif takes(model, "attention_mask"):  # audio
        first = next(iter(inputs.values()))
        mask = torch.arange(first.shape[1]) < torch.tensor([[1.0], [0.7]]) * first.shape[1]
        cases["padded frames"] = forward(inputs | {"attention_mask": mask.long()})
    cases |= {name: forward(masked) for name, masked in padded.items()}
    if takes(model, "use_cache"):
        cases["no cache"] = forward(padded.get("right padding", inputs) | {"use_cache": False})
    if is_text and takes(model, "position_ids"):
        packed = {name: x[:1] for name, x in inputs.items()} | {"position_ids": POSITIONS}
        cases["packed"] = forward(packed | {"use_cache": False} if "no cache" in cases else packed)
        cases["packed, ones"] = forward(packed | {"attention_mask": MASKS["ones"][:1].long()})
    if is_text or "decoder_input_ids" in inputs:
        cases["offsets"] = forward(with_offsets(inputs, model))
    if "attention_mask" in padded.get("ones", ()) and is_text:
        rows = (PLACE[:, None] > 9) | (
            PLACE > 9
        )  # the last queries have no key that is not covered
        added = (rows * torch.finfo(torch.float32).min).expand(2, 1, -1, -1)
        cases["4-D, whole rows"] = forward(inputs | {"attention_mask": added})
    if model.can_generate():
        left, right = (padded.get(f"{side} padding", inputs) for side in ("left", "right"))
        cases["generate"] = generation(left)
        cases["generate, right padding"] = generation(right)
        cases["generate, static cache"] = generation(left, cache_implementation="static")
    if image := with_image(model):
        cases["image"] = forward(image)
        cases["image, no cache"] = forward(image | {"use_cache": False})
        # Without a mask, some models' `eager` takes an image's positions for packed sequences.
        ones = {"attention_mask": torch.ones_like(image["input_ids"])}
        cases["offsets, image"] = forward(with_offsets(ones | image, model))
        cases["image, generate"] = generation(image)
    cases["gradient"] = gradient(padded.get("right padding", inputs))
    return cases


@torch.no_grad()
def outcome(run, model):
    torch.manual_seed(0)  # some models draw noise
    return run(model)


def difference(results, expected):
    assert [x.shape for x in results] == [x.shape for x in expected]
    worst = 0.0
    for x, y in zip(results, expected, strict=True):
        is_number = y.abs() < 1e30
        error = (x - y)[is_number].norm() / y[is_number].norm().clamp(min=1e-20)
        worst = max(worst, error.nan_to_num(torch.inf).item())
    return worst


def with_floats_in(dtype, model):
    """Its weights, and its inputs."""

    def cast(module, args, kwargs):
        floats = (name for name, x in kwargs.items() if getattr(x, "dtype", None) == torch.float32)
        return args, kwargs | {name: kwargs[name].to(dtype) for name in floats}

    model.to(dtype).register_forward_pre_hook(cast, with_kwargs=True)
    return model


def kernels_launched(model, cases, monkeypatch):
    """By the model in bf16. Each call is planned as for an H100, then left to the reference."""
    launched = set()
    device = Device(-1, "recorder", "sm_90a", 132, 50 << 20)
    recorder = types.SimpleNamespace(
        device=device, counter=256, run=lambda x, _: launched.add(x.spec)
    )

    def plan_too(*tensors, **options):
        with hooked(recorder):
            cute_attention.attention(*tensors, **options)
        return cute_attention.reference.attention(*tensors, **options)

    forget_plans()
    monkeypatch.setattr(_layer, "attention", plan_too)
    with_floats_in(torch.bfloat16, model)
    for name in cases.keys() & {"no mask", "right padding", "holes", "packed", "generate", "image"}:
        try:
            outcome(cases[name], model)
        except RuntimeError as error:  # not every model runs in bf16, but our refusals count
            if isinstance(error, NotImplementedError) and "cute" in str(error):
                raise
    return launched


def kernels_planned(config, monkeypatch):
    """And whether the plan claims to be complete."""
    planned = set()
    monkeypatch.setattr(cute_core, "precompile", lambda specs, **_: planned.update(specs) or 0)
    monkeypatch.setattr(triton_paged_metadata, "precompile", lambda *_, **__: 0)
    with suppress(CompileError):
        cute_attention.precompile(
            config=json.loads(config.to_json_string()),
            dtypes=[torch.bfloat16],
            architectures=["sm_90a"],
        )
        return planned, True
    return planned, False


def eager_outcome(run, model, keeps_apart, all_boolean=False):
    """The masks that transformers makes stand for bools. Those that a model computes do not."""
    made = []

    def make_mask(*args, **given):
        made.append(masking_utils.eager_mask(*args, **given))
        return made[-1]

    def is_boolean(mask):
        return all_boolean or any(mask is x for x in made)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(AttentionMaskInterface._global_mapping, "eager", make_mask)
        find = lambda _, name, eager: as_documented(eager, keeps_apart, is_boolean)  # noqa: E731
        patch.setattr(AttentionInterface, "get_interface", find)
        return outcome(run, model)


def sdpa_is_like_eager(run, eager):
    with suppress(Exception):  # not every model has it
        sdpa = build(eager.config, "sdpa", eager.state_dict())
        return difference(outcome(run, sdpa), outcome(run, eager)) <= LIMIT
    return False


def check_model(model_type, eager, inputs, monkeypatch):
    """Returns how it ended, for the summary."""
    register()
    ours = build(eager.config, "cute", eager.state_dict())
    faults, ran = {}, {}
    for name, run in cases_for(eager, inputs).items():
        is_packed = name.startswith("packed")
        try:
            expected = eager_outcome(run, eager, keeps_apart=is_packed)
        except Exception:
            continue  # the model itself cannot do this
        try:
            results = outcome(run, ours)
        except NotImplementedError as error:
            is_named = 'attn_implementation="cute" does not take' in str(error)
            if name.startswith("offsets") and is_named and "cu_seq_lens_q" in str(error):
                assert model_type not in TAKE_OFFSETS, error
                continue
            assert is_named and '"eager"' in str(error) and model_type.startswith(REFUSED), error
            return "refused"
        ran[name] = run
        error = difference(results, expected)
        if is_packed and error > LIMIT and not eager._supports_flash_attn:
            error = difference(results, eager_outcome(run, eager, keeps_apart=False))
        # Some models fold more into the mask only for `eager`, such as an indexer's choice.
        all_boolean = error > LIMIT and not sdpa_is_like_eager(run, eager)
        if all_boolean:
            error = min(error, difference(results, eager_outcome(run, eager, is_packed, True)))
        if name == "gradient" and error > LIMIT:  # some are too ill-conditioned for float32
            twins = (with_floats_in(torch.float64, copy.deepcopy(x)) for x in (ours, eager))
            error = difference(outcome(run, next(twins)), eager_outcome(run, next(twins), False))
        if error > LIMIT:
            faults[name] = error
    assert not faults
    assert "no mask" in ran

    launched = kernels_launched(ours, ran, monkeypatch)
    planned, is_complete = kernels_planned(eager.config, monkeypatch)
    assert launched <= planned or not is_complete
    if not launched:
        return "equal, by its own attention"
    return (
        "equal"
        + ", with an image too" * ("image" in ran)
        + ", plan named as partial" * (not is_complete)
    )


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_sample(model_type, monkeypatch, record_property):
    record_property("sweep", check_model(model_type, *tiny_model(model_type), monkeypatch))


@pytest.mark.full
@pytest.mark.parametrize("model_type", sorted({*model_types()} - {*SAMPLE}))
def test_every_other_model(model_type, monkeypatch, record_property):
    try:
        eager, inputs = tiny_model(model_type)
    except LookupError as error:
        pytest.skip(str(error)[:160])
    record_property("sweep", check_model(model_type, eager, inputs, monkeypatch))
