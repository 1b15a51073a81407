"""The indexer's ops in `torch.ops.cute_attention`: what `torch.compile` and other tracers see."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import triton_paged_metadata as eager
from triton_paged_metadata import arguments

from .._runtime.routes import refuse_wrappers
from .library import new_result, register


def _names(schema: str) -> list[str]:
    return [argument.split()[-1] for argument in schema.split(", ")]


def _traced(name: str, schema: str, check: Callable[..., Any], dtype: torch.dtype) -> Any:
    """Registers an op and its `out=` twin, and returns a function that calls one of them.

    `check` takes the op's arguments but `validate`, then `out`, and returns the result's shape.
    """
    names = [*_names(schema), "out"]

    def real(*values: Any) -> Tensor:
        return getattr(eager, name)(**dict(zip(names, values, strict=False)))

    def real_out(*values: Any) -> None:
        real(*values)

    def shape(*values: Any) -> tuple[int, int]:
        return check(*(x for n, x in zip(names, values, strict=True) if n != "validate"))

    def fake(first: Tensor, *others: Any) -> Tensor:
        return new_result(first, shape(first, *others, None), dtype)

    def fake_out(*values: Any) -> None:
        shape(*values)

    functional = register(name, f"({schema}) -> Tensor", real, fake)
    writing_out = register(f"{name}_out", f"({schema}, Tensor(a!) out) -> ()", real_out, fake_out)

    def call(*values: Any, out: Tensor | None) -> Tensor:
        refuse_wrappers(dict(zip(names, (*values, out), strict=True)))
        if out is None:
            return functional(*values)
        writing_out(*values, out)
        return out

    return call


get_paged_mqa_logits_metadata = _traced(
    "get_paged_mqa_logits_metadata",
    "Tensor context_lens, SymInt block_size, SymInt num_sms",
    arguments.check_schedule,
    torch.int32,
)
paged_mqa_logits = _traced(
    "paged_mqa_logits",
    "Tensor q, Tensor kv_cache, Tensor weights, Tensor context_lens, Tensor page_table, "
    "Tensor schedule, SymInt max_context_len, bool clean, bool validate",
    arguments.check_paged_logits,
    torch.float32,
)
mqa_logits = _traced(
    "mqa_logits",
    "Tensor q, Tensor k, Tensor k_scale, Tensor weights, Tensor starts, Tensor ends, bool clean, "
    "SymInt? max_keys, bool validate",
    arguments.check_ragged_logits,
    torch.float32,
)
topk_indices = _traced(
    "topk_indices",
    "Tensor logits, Tensor lengths, SymInt k, Tensor? starts, Tensor? page_table, "
    "SymInt? page_size, bool validate",
    arguments.check_topk,
    torch.int32,
)
page_table_from_csr = _traced(
    "page_table_from_csr",
    "Tensor indptr, Tensor indices, SymInt width, bool validate",
    arguments.check_csr,
    torch.int32,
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
    lambda cache, k, slots, rounded, _: arguments.check_indexer_append(cache, k, slots, rounded),
)
register(
    "append_mla_cache",
    f"(Tensor(a!) cache, Tensor kv, Tensor? rotary, {_APPEND}",
    _append_mla,
    lambda cache, kv, rotary, slots, rounded, _: arguments.check_mla_append(
        cache, kv, rotary, slots, rounded
    ),
)
