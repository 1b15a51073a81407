"""Which layers a call's `cu_seq_lens_q` and `cu_seq_lens_k` are meant for.

They count the text's tokens, but a model forwards its keywords to every layer: to towers and cross
attention too. Token counts can coincide, so a layer's place in its model decides.
"""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.import_utils import is_tracing

from .._runtime import torch_internals
from ._bands import Band

_REFUSAL = 'attn_implementation="cute" does not take cu_seq_lens_q and cu_seq_lens_k'
_WAY_OUT = "leave them out, and give each sequence a row of its own"
_OTHER_TOKENS = f"{_REFUSAL} that do not run from 0 to the number of a layer's tokens: {_WAY_OUT}"


def mark_layers(model: Any) -> None:
    """Tells a model's layers what only the whole of it shows. Its parts were told first."""
    found = ((x, getattr(x, "config", None)) for x in model.modules())
    configs = {x: config for x, config in found if isinstance(config, PreTrainedConfig)}
    if not any(config._attn_implementation == "cute" for config in configs.values()):
        return
    text = model.config.get_text_config(decoder=True)
    is_tower = text.base_config_key in ("vision_config", "audio_config")
    layers = [x for x in configs if not isinstance(x, PreTrainedModel)]
    others = [x for x in configs if is_tower or type(configs[x]) is not type(text)]
    has_no_text_layers = bool(layers) and {*layers} <= {*others} and not is_tower
    if getattr(model.config, "is_encoder_decoder", False) or has_no_text_layers:
        for layer in model.modules():
            layer._cute_offsets = "refuse"
    else:
        for layer in (x for other in others for x in _with_helpers(other, configs)):
            layer._cute_offsets = "ignore"


def _with_helpers(layer: nn.Module, configs: dict[nn.Module, Any]) -> list[Any]:
    """A module without a configuration belongs to the nearest one above it that has one."""
    helpers = (child for child in layer.children() if child not in configs)
    return [layer, *(x for helper in helpers for x in _with_helpers(helper, configs))]


def is_cross_attention(module: nn.Module, band: Band | None) -> bool:
    if "Cross" in type(module).__name__ or getattr(module, "is_cross_attention", False):
        return True
    is_causal = getattr(module, "is_causal", False) or (band is not None and band.causal)
    return getattr(module, "is_decoder", False) and not is_causal


def own_offsets(
    module: nn.Module, band: Band | None, q: Tensor, k: Tensor, given: dict[str, Any]
) -> tuple[Any, Any]:
    """The given offsets of the queries and the keys, or Nones if they are another layer's."""
    mark = getattr(module, "_cute_offsets", None)
    if mark == "refuse":
        raise NotImplementedError(
            f"{_REFUSAL} in a model with several stacks, such as an encoder and a decoder, since "
            f"they do not say whose tokens they count: {_WAY_OUT}"
        )
    if mark == "ignore" or is_cross_attention(module, band):
        return None, None
    q_offsets, k_offsets = given["cu_seq_lens_q"], given.get("cu_seq_lens_k")
    k_offsets = q_offsets if k_offsets is None else k_offsets
    if band is None or band.checked_offsets is not q_offsets:
        # Some models add tokens of their own to the text.
        fits = _spans(q_offsets, q) & _spans(k_offsets, k)
        if is_tracing(fits):
            torch_internals.assert_async(fits, _OTHER_TOKENS)
        elif not fits:
            raise NotImplementedError(_OTHER_TOKENS)
        elif band is not None:
            band.checked_offsets = q_offsets
    return q_offsets, k_offsets


def _spans(offsets: Tensor, tokens: Tensor) -> Tensor:
    return (offsets[0] == 0) & (offsets[-1] == tokens.shape[0] * tokens.shape[1])
