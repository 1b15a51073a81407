"""The parameters that dense and sparse kernels have in common."""

from typing import Any

from cute_core.attention.combine.params import TASKS, Result
from cute_core.attention.mask import Mask
from cute_core.attention.numbers import Numbers
from cute_core.attention.pages import Pages
from cute_core.attention.variants.arguments import Arguments
from cute_core.device.rows import Rows
from cute_core.fast_math import LOG2_E, Divisor
from cute_core.runtime.spec import Pointer
from cute_core.runtime.tensors import TensorInfo

from .cache_formats import CacheFormat
from .config import MlaConfig


def common_params(config: MlaConfig, call: Any, cache: TensorInfo) -> dict[str, Any]:
    """For a call whose tensors have (batch, token, head) axes."""
    pointers, cache_format = call.pointers, config.cache_format
    return {
        "q_latent": Rows.of(pointers.q, call.q),
        "q_rotary": Rows.of(pointers.q_rotary, call.q_rotary),
        "scales": scale_rows(Pointer("kv_scales"), cache, cache_format),
        "pages": Pages.of(pointers.page_table, call.page_table, cache),
        "final": Result(Rows.of(pointers.out, call.out), Rows.of(pointers.lse, call.lse)),
        "tasks": TASKS,
        "heads": Divisor.of(max(call.q.shape[2], 1)),
        "scale": (cache_format.key**-0.5 if call.scale is None else call.scale) * LOG2_E,
        "out_scale": call.out_scale,
        **_descales(config, call),
        "sink": Numbers.of(pointers.sink, call.sink),
        "mask": Mask.of(call.causal, None),
        "variant": Arguments.of(call.variant),
    }


def scale_rows(start: Pointer, cache: TensorInfo, cache_format: CacheFormat) -> Rows | None:
    if not cache_format.scales_apart:
        return None
    return Rows(start, cache.strides[0], cache_format.scale_bytes, 0)


def _descales(config: MlaConfig, call: Any) -> dict[str, Any]:
    """One `kv_descale` multiplies the scores and the output. A pair multiplies the keys instead."""
    pointers = call.pointers
    descales: dict[str, Any] = dict.fromkeys(("q_descale", "kv_descale", "part_descales"))
    if config.has_descales:
        descales["q_descale"] = Numbers.of(pointers.q_descale, call.q_descale)
        descales["kv_descale"] = Numbers.of(pointers.kv_descale, call.kv_descale)
    if config.cache_format.is_plain_fp8:
        parts = Pointer("latent_descale"), pointers.rotary_descale
        descales["part_descales"] = tuple(Numbers.of(start, None) for start in parts)
    return descales
