"""Asks a transformers model what its attention layers pass, without weights or real inputs.

The model is built on the meta device. A whole forward pass would need inputs for each of its towers
and values for its routers. So each attention layer is called alone, with made-up arguments, and is
stopped when it reaches the attention function.
"""

import copy
import importlib
import inspect
import pkgutil
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, PreTrainedModel

from ._layer import kernel_head_dim

_PROBE = "cute_probe"
#: How the names of a type's classes end, from those with the most parts.
_ENDINGS = "ForConditionalGeneration", "ForCausalLM", "Model"
_TOKENS = 4
#: The axes that hidden states have before their channels.
_LEADING = (1, _TOKENS), (_TOKENS,), (1, _TOKENS, _TOKENS)


class Call(NamedTuple):
    """What one kind of layer passes."""

    config: Any  # of the part of the model that it is in
    heads: int
    head_dims: tuple[int, int]  # of keys and of values
    softcap: float | None
    keys_are_values: bool


def survey(config: Any) -> tuple[list[Call], list[str]]:
    """The calls of a model's layers, and the names of the layers that could not be run."""
    AttentionInterface.register(_PROBE, _stop)
    calls, failures = [], []
    with torch.device("meta"), torch.no_grad(), torch.random.fork_rng(devices=[]):
        options = {"attn_implementation": "eager", "dtype": torch.float32}
        model = model_class(config)._from_config(copy.deepcopy(config), **options).eval()
        kinds = {_kind(layer): layer for layer in model.modules() if _calls_attention(layer)}
        for layer in kinds.values():
            layer.config._attn_implementation = _PROBE
            if isinstance(outcome := _probe(layer), NotImplementedError):
                outcome = _probe_on_the_cpu(layer)
            if isinstance(outcome, Call):
                calls.append(outcome)
            else:
                failures.append(f"{type(layer).__name__}, which could not be run: {outcome!r}")
    return calls, list(dict.fromkeys(failures))


def model_class(config: Any) -> Any:
    """The class that a configuration names, or else the most complete one of its type."""
    package = importlib.import_module(type(config).__module__.rpartition(".")[0])
    files = (x.name for x in pkgutil.iter_modules(package.__path__))
    modules = (f"{package.__name__}.{name}" for name in files if name.startswith("modeling_"))
    classes = [
        kind
        for module in modules
        for kind in vars(importlib.import_module(module)).values()
        if isinstance(kind, type) and issubclass(kind, PreTrainedModel)
        if getattr(kind, "config_class", None) is type(config)
        if not kind.__name__.endswith("PreTrainedModel")
    ]
    classes.sort(key=lambda kind: len(kind.__name__))  # a part's name extends the whole's
    if not classes:
        raise LookupError(f"transformers has no model for {type(config).__name__}")
    named = [kind for kind in classes if kind.__name__ in (config.architectures or ())]
    usual = [kind for end in _ENDINGS for kind in classes if kind.__name__.endswith(end)]
    return (named or usual or classes)[0]


def _calls_attention(layer: nn.Module) -> bool:
    methods = (x for base in type(layer).__mro__[:-2] for x in vars(base).values())
    codes = (inspect.unwrap(x).__code__ for x in methods if inspect.isfunction(x))
    is_model = isinstance(layer, PreTrainedModel)
    return not is_model and any("ALL_ATTENTION_FUNCTIONS" in code.co_names for code in codes)


def _kind(layer: nn.Module) -> Any:
    """Layers that differ only in their place make the same calls."""
    plain = (int, float, str, type(None))
    settings = [(n, x) for n, x in vars(layer).items() if isinstance(x, plain) and n != "layer_idx"]
    return type(layer), type(layer.config), *settings, *(x.shape for x in layer.parameters())


class _Reached(Exception):
    """Carries a layer's call out of it, or the reason why it is none."""


def _stop(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **given: Any
) -> None:
    if not (query.dim() == key.dim() == value.dim() == 4 and query.shape[3] == key.shape[3]):
        raise _Reached(ValueError(f"its query had shape {tuple(query.shape)}"))
    dims = kernel_head_dim(query.shape[3]), kernel_head_dim(value.shape[3])
    raise _Reached(Call(module.config, query.shape[1], dims, given.get("softcap"), key is value))


class _Progress(TorchFunctionMode):
    """Counts the operations that succeed."""

    steps = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.steps += 1
        return result


def _probe(layer: nn.Module) -> Call | Exception:
    """A layer can get far with hidden states in the wrong layout, so each is searched apart."""
    choices, outcomes = _choices(layer), []
    first = next(iter(choices))
    for layout in range(len(_LEADING)):
        outcomes.append(
            _search(layer, choices | {first: choices[first][layout :: len(_LEADING)] or [None]})
        )
        if isinstance(outcomes[-1], (Call, NotImplementedError)):
            return outcomes[-1]
    return outcomes[0]


def _search(layer: nn.Module, choices: dict[str, list[Any]]) -> Call | Exception:
    """Changes one argument at a time, and keeps each change with which the layer gets further."""

    def attempt(arguments: dict[str, Any]) -> tuple[float, Any]:
        with _Progress() as progress:
            try:
                layer(**arguments)
            except _Reached as reached:
                return (torch.inf if isinstance(reached.args[0], Call) else 0), reached.args[0]
            except Exception as error:
                return progress.steps, error
        return 0, LookupError("it did not call the attention function")

    arguments = {name: values[0] for name, values in choices.items()}
    (furthest, outcome), before = attempt(arguments), -1.0
    while before < furthest:
        before = furthest
        for name, value in ((name, x) for name, values in choices.items() for x in values):
            if isinstance(outcome, Call):
                return outcome
            steps, result = attempt(arguments | {name: value})
            if steps > furthest:
                furthest, outcome, arguments = steps, result, arguments | {name: value}
    return outcome


def _probe_on_the_cpu(layer: nn.Module) -> Call | Exception:
    """For a layer that reads its tensors' values. Only this one layer gets weights."""
    with torch.device("cpu"):
        layer = copy.deepcopy(layer).to_empty(device="cpu")
        for x in (*layer.parameters(), *layer.buffers()):
            x.zero_()
        return _probe(layer)


def _under_any_key(value: Any, **others: Any) -> dict[Any, Any]:
    return defaultdict(lambda: value, **others)


def _choices(layer: nn.Module) -> dict[str, list[Any]]:
    """What each argument may be, the likeliest first."""
    inputs = [x.in_features for x in layer.modules() if isinstance(x, nn.Linear)]
    widths = dict.fromkeys([*inputs, *(n for x in layer.parameters() for n in x.shape[:2])])
    states = [torch.zeros(*axes, width) for width in widths for axes in _LEADING]

    sizes = vars(layer.config) | vars(layer)
    dims = [x for name, x in sizes.items() if type(x) is int and x > 0 and "_dim" in name]
    dims = list(dict.fromkeys([2, 1, *dims, *(x // 2 for x in dims)]))
    shapes = [(*axes, dim) for dim in dims for axes in ((1, _TOKENS), (_TOKENS,), (1, 1), (1,))]
    angles = [torch.zeros(shape) for shape in shapes]
    rotations = [*((x, x) for x in angles), *angles, *(x.to(torch.complex64) for x in angles)]
    rotations += [_under_any_key((x, x)) for x in angles]  # by the kind of layer
    shared = [_under_any_key((x[None], x[None])) for x in angles[::4]]

    places = torch.arange(_TOKENS)[None]
    mask = torch.zeros(1, 1, _TOKENS, _TOKENS)
    counts = torch.arange(-_TOKENS, _TOKENS + 1)[None, -_TOKENS - 1 :]
    masks = [None, mask, counts, _under_any_key(mask, compression=counts), places >= 0]
    by_name: dict[str, list[Any]] = {
        "mask": masks,
        "cu_seq": [torch.tensor([0, _TOKENS], device="cpu")],
        "shared_kv": shared,
        "position_ids": [places, places[..., None].expand(-1, -1, 2)],
        "cache_position": [places[0]],
        "height": [2],
        "width": [2],
        "cache": [None],
        "past_": [None],
    }
    for part in ("position_emb", "freqs", "rotary", "rope"):
        by_name[part] = [*rotations, None, *states]

    choices: dict[str, list[Any]] = {}
    for index, (name, parameter) in enumerate(inspect.signature(layer.forward).parameters.items()):
        known = next((values for part, values in by_name.items() if part in name), None)
        if parameter.kind is parameter.VAR_KEYWORD:
            choices.setdefault("position_ids", [places])
        elif parameter.kind is parameter.VAR_POSITIONAL:
            continue
        elif known is not None:
            choices[name] = known
        elif parameter.default is parameter.empty or index == 0:
            choices[name] = [*states, None, _TOKENS, *rotations]
        elif parameter.default is None:
            choices[name] = [None, *states]
    return choices
