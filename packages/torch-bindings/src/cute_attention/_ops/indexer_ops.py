"""The indexer's ops in `torch.ops.cute_attention`: what `torch.compile` and other tracers see."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import triton_paged_metadata as eager
from triton_paged_metadata import _arguments

from .._runtime.routes import register

#: The arguments of each op that has an `out=` twin, and `out`.
NAMES: dict[str, tuple[str, ...]] = {}


def _register(name: str, schema: str, check: Callable[..., tuple[int, int]], logits: bool) -> None:
    """An op and its `out=` twin. `check` takes the op's arguments but `validate`, then `out`."""
    names = [argument.split()[-1] for argument in schema.split(", ")]
    NAMES[name] = (*names, "out")

    def real(*arguments: Any) -> Tensor:
        return getattr(eager, name)(**dict(zip([*names, "out"], arguments, strict=False)))

    def real_out(*arguments: Any) -> None:
        real(*arguments)

    def shape(arguments: tuple[Any, ...], out: Tensor | None) -> tuple[int, int]:
        return check(*(x for n, x in zip(names, arguments, strict=True) if n != "validate"), out)

    def fake(*arguments: Any) -> Tensor:
        floats = torch.float64 if arguments[0].dtype == torch.float64 else torch.float32
        return arguments[0].new_empty(shape(arguments, None), dtype=floats if logits else torch.int)

    def fake_out(*arguments: Any) -> None:
        shape(arguments[:-1], arguments[-1])

    register(name, f"({schema}) -> Tensor", real, fake)
    register(f"{name}_out", f"({schema}, Tensor(a!) out) -> ()", real_out, fake_out)


_register(
    "get_paged_mqa_logits_metadata",
    "Tensor context_lens, SymInt block_size, SymInt num_sms",
    _arguments.check_schedule,
    logits=False,
)
_register(
    "paged_mqa_logits",
    "Tensor q, Tensor kv_cache, Tensor weights, Tensor context_lens, Tensor page_table, "
    "Tensor schedule, SymInt max_context_len, bool clean, bool validate",
    _arguments.check_paged_logits,
    logits=True,
)
_register(
    "mqa_logits",
    "Tensor q, Tensor k, Tensor k_scale, Tensor weights, Tensor starts, Tensor ends, bool clean, "
    "SymInt? max_keys, bool validate",
    _arguments.check_ragged_logits,
    logits=True,
)
_register(
    "topk_indices",
    "Tensor logits, Tensor lengths, SymInt k, Tensor? starts, Tensor? page_table, "
    "SymInt? page_size, bool validate",
    _arguments.check_topk,
    logits=False,
)
_register(
    "page_table_from_csr",
    "Tensor indptr, Tensor indices, SymInt width, bool validate",
    _arguments.check_csr,
    logits=False,
)


def _append_indexer(cache: Tensor, k: Tensor, slots: Tensor, rounded: bool, validate: bool) -> None:
    eager.append_indexer_cache(cache, k, slots, power_of_two_scales=rounded, validate=validate)


def _append_mla(
    cache: Tensor, kv: Tensor, rotary: Tensor | None, slots: Tensor, rounded: bool, validate: bool
) -> None:
    tokens = kv if rotary is None else (kv, rotary)
    eager.append_mla_cache(cache, tokens, slots, power_of_two_scales=rounded, validate=validate)


_APPEND = "Tensor slots, bool power_of_two_scales, bool validate) -> ()"
register(
    "append_indexer_cache",
    f"(Tensor(a!) cache, Tensor k, {_APPEND}",
    _append_indexer,
    lambda *arguments: _arguments.check_indexer_append(*arguments[:-1]),
)
register(
    "append_mla_cache",
    f"(Tensor(a!) cache, Tensor kv, Tensor? rotary, {_APPEND}",
    _append_mla,
    lambda *arguments: _arguments.check_mla_append(*arguments[:-1]),
)
