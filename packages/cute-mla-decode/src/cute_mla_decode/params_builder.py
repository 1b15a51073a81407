"""The parameters that dense and sparse kernels have in common."""

from typing import Any

from cute_core.attention.combine.params import TASKS, Result
from cute_core.attention.mask import Mask
from cute_core.attention.numbers import Numbers
from cute_core.attention.pages import Pages
from cute_core.attention.variants.arguments import Arguments
from cute_core.device.rows import Rows
from cute_core.fast_math import LOG2_E, Divisor
from cute_core.runtime.tensors import TensorInfo

from .sizes import KEY


def common_params(call: Any, cache: TensorInfo) -> dict[str, Any]:
    """For a call whose tensors have (batch, token, head) axes."""
    pointers = call.pointers
    return {
        "q_latent": Rows.of(pointers.q, call.q),
        "q_rotary": Rows.of(pointers.q_rotary, call.q_rotary),
        "pages": Pages.of(pointers.page_table, call.page_table, cache),
        "final": Result(Rows.of(pointers.out, call.out), Rows.of(pointers.lse, call.lse)),
        "tasks": TASKS,
        "heads": Divisor.of(max(call.q.shape[2], 1)),
        "scale": (KEY**-0.5 if call.scale is None else call.scale) * LOG2_E,
        "out_scale": call.out_scale,
        "sink": Numbers.of(pointers.sink, call.sink),
        "mask": Mask.of(call.causal, None),
        "variant": Arguments.of(call.variant),
    }
