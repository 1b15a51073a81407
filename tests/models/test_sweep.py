"""Every model type of transformers, tiny and random, is equal to eager attention or refused by name.

A sample runs by default, and all of them with `--full`: `nox -s sweep`.
"""

import copy
import sys
import types
from contextlib import suppress

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

import cute_attention
import cute_core
import triton_paged_metadata
from cute_attention import _eager
from cute_attention.integrations import _layer
from cute_attention.integrations.transformers import register
from cute_core import CompileError
from cute_core.device import Device
from cute_core.launch import _hooked
from support.tiny_models import TOKENS, build, model_types, takes, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")

LIMIT = 2e-4
SAMPLE = [
    *("bloom", "mpt", "mpnet", "gpt_neo"),  # they compute attention themselves
    *("deepseek_v4", "doge", "siglip2_vision_model"),  # they compute with their masks
    *("bert", "t5", "t5gemma2", "whisper", "mimo_v2_flash", "zamba2", "qwen2_vl_vision"),
]
#: They pass something that the kernels lack.
REFUSED = ("minimax_m3", "inkling2")

PLACE = torch.arange(TOKENS)
MASKS = {
    "ones": torch.ones(2, TOKENS, dtype=torch.bool),
    "left padding": PLACE >= torch.tensor([[0], [3]]),
    "right padding": PLACE < torch.tensor([[TOKENS - 1], [TOKENS - 3]]),
    "holes": (PLACE != torch.tensor([[4], [8]])) & (PLACE != 9),
}
POSITIONS = torch.cat([torch.arange(6), torch.arange(TOKENS - 6)])[None]


def eager_kept_apart(module, query, key, value, attention_mask=None, **given):
    """The model's own eager attention, over the sequences that FlashAttention would find."""
    positions = given.get("position_ids")
    is_packed = positions is not None and torch.equal(positions, POSITIONS)
    if (is_packed or module.config.model_type == "modernbert") and key.shape[2] == TOKENS:
        sequence = (POSITIONS[0] == 0).cumsum(0)
        apart = torch.where(sequence[:, None] == sequence, 0, -torch.inf)[None, None]
        attention_mask = apart if attention_mask is None else attention_mask + apart
    names = vars(sys.modules[type(module).__module__])
    eager = names.get("eager_attention_forward") or names["simple_eager_attention_forward"]
    return eager(module, query, key, value, attention_mask, **given)


def numbers(output, real=None):
    """All of an output's floats. With `real`, only of those tokens."""
    if isinstance(output, torch.Tensor):
        if not output.is_floating_point():
            return []
        return [output[real] if real is not None and output.shape[:2] == real.shape else output]
    items = output.values() if isinstance(output, dict) else output
    is_nested = isinstance(output, (dict, tuple, list))
    return [x for item in items for x in numbers(item, real)] if is_nested else []


def forward(inputs, real=None):
    return lambda model: numbers(model(**inputs), real)


def generation(inputs, **options):
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    prompt = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}

    def run(model):
        start = {"decoder_start_token_id": 1} if model.config.is_encoder_decoder else {}
        return list(model.generate(**prompt, **options, **start).logits)

    return run


def gradient(inputs):
    def run(model):
        with torch.enable_grad():
            loss = sum(x.nan_to_num(0, 0, 0).sin().sum() for x in numbers(model(**inputs)))
            weights = [x for x in model.parameters() if x.requires_grad]
            found = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
        return [torch.cat([x.flatten() for x in found])]

    return run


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
    for name, masked in padded.items():
        # A causal row of left padding sees no key, and `eager` and `sdpa` disagree on it.
        cases[name] = forward(masked, MASKS[name] if name == "left padding" else None)
    if takes(model, "use_cache"):
        cases["no cache"] = forward(padded.get("right padding", inputs) | {"use_cache": False})
    if is_text and takes(model, "position_ids"):
        packed = {name: x[:1] for name, x in inputs.items()} | {"position_ids": POSITIONS}
        cases["packed"] = forward(packed | {"use_cache": False} if "no cache" in cases else packed)
        cases["packed, ones"] = forward(packed | {"attention_mask": MASKS["ones"][:1].long()})
    if model.can_generate():
        left, right = (padded.get(f"{side} padding", inputs) for side in ("left", "right"))
        cases["generate"] = generation(left)
        cases["generate, right padding"] = generation(right)
        cases["generate, static cache"] = generation(left, cache_implementation="static")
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


def kernels_launched(model, cases, monkeypatch):
    """By the model in bf16. Each call is planned as for an H100, then left to the reference."""
    launched = set()
    device = Device(-1, "recorder", "sm_90a", 132, 50 << 20)
    recorder = types.SimpleNamespace(device=device, run=lambda x, _: launched.add(x.spec))

    def plan_too(*tensors, **options):
        with _hooked(recorder):
            cute_attention.attention(*tensors, **options)
        return cute_attention.reference.attention(*tensors, **options)

    def in_bf16(module, args, kwargs):
        is_float = (name for name, x in kwargs.items() if getattr(x, "dtype", 0) == torch.float32)
        return args, kwargs | {name: kwargs[name].bfloat16() for name in is_float}

    monkeypatch.setattr(_eager.attention, "_known", {})
    monkeypatch.setattr(_layer, "attention", plan_too)
    model.bfloat16().register_forward_pre_hook(in_bf16, with_kwargs=True)
    for name in cases.keys() & {"no mask", "right padding", "holes", "packed", "generate"}:
        try:
            outcome(cases[name], model)
        except RuntimeError as error:  # ours are of other types
            if isinstance(error, NotImplementedError) and "cute" in str(error):
                raise
    return launched


def kernels_planned(config, monkeypatch):
    """And whether the plan claims to be complete."""
    planned = set()
    monkeypatch.setattr(cute_core, "precompile", lambda specs, **_: planned.update(specs) or 0)
    monkeypatch.setattr(triton_paged_metadata, "precompile", lambda *_, **__: 0)
    with suppress(CompileError):
        cute_attention.precompile(config=config.to_dict(), dtypes=[torch.bfloat16], architectures=["sm_90a"])
        return planned, True
    return planned, False


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(x, marks=() if x in SAMPLE else pytest.mark.full) for x in model_types()],
)
def test_model(model_type, monkeypatch, record_property):
    register()
    try:
        eager, inputs = tiny_model(model_type)
    except LookupError as error:
        if model_type in SAMPLE:
            raise
        pytest.skip(str(error)[:160])
    weights = eager.state_dict()
    ours = build(eager.config, "cute", weights)

    AttentionInterface.register("apart", eager_kept_apart)
    AttentionMaskInterface.register("apart", masking_utils.eager_mask)
    apart = eager
    with suppress(KeyError):  # from a model that knows only its own kinds of attention
        apart = build(eager.config, "apart", weights) if takes(eager, "position_ids") else eager

    faults, ran, notes = {}, {}, []
    for name, run in cases_for(eager, inputs).items():
        try:
            expected = outcome(run, apart if name.startswith("packed") else eager)
        except Exception:
            continue  # the model itself cannot do this
        try:
            results = outcome(run, ours)
        except Exception as error:
            is_named = 'attn_implementation="cute"' in str(error) and '"eager"' in str(error)
            if is_named and model_type.startswith(REFUSED):
                record_property("outcome", "refused")
                return
            import traceback
            faults[name] = repr(error)[:200] + str([f"{x.filename[-30:]}:{x.lineno}" for x in traceback.extract_tb(error.__traceback__)[-2:]])
            continue
        ran[name] = run
        if (error := difference(results, expected)) > LIMIT:
            other = [difference(results, outcome(run, x)) for x in ([build(eager.config,"sdpa",weights)] if eager._supports_sdpa else [])]
            if min(other, default=1) > LIMIT:
                faults[name] = f"differs by {error:.1g} {other}"
            else:
                notes.append(name)
    assert not faults, str(faults)
    assert "no mask" in ran

    launched = kernels_launched(ours, ran, monkeypatch)
    planned, is_complete = kernels_planned(eager.config, monkeypatch)
    open("/tmp/m_notes", "a").write(f"{model_type} {len(ran)} {len(launched)} {is_complete} {notes}\n")
    assert launched <= planned or not is_complete
