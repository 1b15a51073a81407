"""`attn_implementation="cute"` for Hugging Face transformers."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ._layer import eager_only, forward
from ._masks import make_mask
from ._offsets import mark_layers

__all__ = ["register"]


def register() -> None:
    """Offer `attn_implementation="cute"`. No model changes until it asks for that."""
    if AttentionInterface().get("cute") is not forward:
        choose = PreTrainedModel.get_correct_attn_implementation
        PreTrainedModel.get_correct_attn_implementation = _then_adapt(choose)
        PreTrainedModel.post_init = _then_mark(PreTrainedModel.post_init)
        PreTrainedModel.set_attn_implementation = _then_mark(
            PreTrainedModel.set_attn_implementation
        )
    AttentionInterface.register("cute", forward)
    AttentionMaskInterface.register("cute", make_mask)


def _then_adapt(choose: Callable[..., str]) -> Callable[..., str]:
    """transformers has no hook for when a model, or a part of one, takes a registered name."""

    @functools.wraps(choose)
    def choose_and_adapt(model: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        if chosen == "cute":
            _adapt(model)
        return chosen

    return choose_and_adapt


def _then_mark(method: Callable[..., None]) -> Callable[..., None]:
    """For the methods after which a model has both its layers and its implementation."""

    @functools.wraps(method)
    def run_and_mark(model: Any, *args: Any, **kwargs: Any) -> None:
        method(model, *args, **kwargs)
        mark_layers(model)

    return run_and_mark


def _adapt(model: Any) -> None:
    file = type(model).__module__
    if file.startswith("transformers.") and not (
        model._supports_sdpa or model._supports_flash_attn
    ):
        eager_only.add(file)
    names = getattr(sys.modules.get(file), "__dict__", {})
    for name, classes in names.items():  # older models look their layers up by the name
        if name.endswith("ATTENTION_CLASSES") and isinstance(classes, dict) and "eager" in classes:
            classes.setdefault("cute", classes["eager"])
    if names.get("__file__") and not model._can_set_attn_implementation():
        warnings.warn(
            f"{type(model).__name__} computes attention itself, so with "
            'attn_implementation="cute" it runs as with "eager"',
            stacklevel=2,
        )
    hides_positions = type(model).__name__ == "ModernBertModel"
    if hides_positions and _show_positions not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_show_positions, with_kwargs=True)


def _show_positions(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """ModernBERT is trained on packed sequences, but shows neither masks nor layers positions."""
    if model.config._attn_implementation == "cute" and kwargs.get("position_ids") is not None:
        kwargs = kwargs | {"model_position_ids": kwargs["position_ids"]}
    return args, kwargs
