"""Describes and checks PyTorch tensors in the kernel packages' terms."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from cute_core.attention.variants.binding import PLAIN, Bound
from cute_core.runtime.tensors import TensorInfo
from cute_fmha_prefill.forward.operation import (
    Problem,
    Tensors,
    Window,
    check_options,
    check_shapes,
)
from cute_mla_decode.dense import operation as latent
from cute_mla_decode.sparse import operation as sparse

VARIANT_TENSOR = "the variant's tensor"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def infos_of(
    names: Sequence[str], tensors: Sequence[Any], required: Collection[str]
) -> list[TensorInfo | None]:
    """For tensors that must all be on the first one's device."""
    infos: list[TensorInfo | None] = []
    for name, x in zip(names, tensors, strict=True):
        if x is None and name not in required:
            infos.append(None)
            continue
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
        if x.device != (device := tensors[0].device):
            raise ValueError(f"{name} must be on {names[0]}'s device {device}, got {x.device}")
        if x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} must be a plain strided tensor, got a sparse or nested one")
        infos.append(TensorInfo(tuple(x.shape), x.stride(), dtype_name(x.dtype)))
    return infos


def _described(bound: Bound, q: Any) -> Bound:
    names = ["q"] + [VARIANT_TENSOR] * len(bound.tensors)
    return bound._replace(tensors=tuple(infos_of(names, (q, *bound.tensors), names)[1:]))


def describe(
    tensors: Tensors,
    causal: bool,
    window: Window | None,
    scale: float | None,
    batch_invariant: bool,
    variant: Bound = PLAIN,
) -> Problem:
    """The call as a problem that has a meaning; whether a kernel can run it is checked later."""
    check_options(causal, window, scale, batch_invariant)
    infos, window = (
        infos_of(Tensors._fields, tensors, ("q", "k", "v")),
        window and (window[0], window[1]),
    )
    problem = Problem(
        Tensors(*infos), causal, window, scale, batch_invariant, _described(variant, tensors.q)
    )
    check_shapes(problem)
    return problem


def describe_latent(
    tensors: Sequence[Any], options: Sequence[Any], variant: Bound = PLAIN
) -> latent.Problem:
    """`describe` for `mla_decode`; the arguments are in the order of its tensors and options."""
    latent.check_options(chosen := latent.Options(*options))
    infos = infos_of(latent.NAMES, tensors, latent.REQUIRED)
    problem = latent.Problem(latent.Tensors(*infos), chosen, _described(variant, tensors[0]))
    latent.check_shapes(problem)
    return problem


def describe_sparse(tensors: Sequence[Any], options: Sequence[Any]) -> sparse.Problem:
    """The same for `sparse_mla`."""
    latent.check_options(chosen := latent.Options(*options))
    infos = infos_of(sparse.NAMES, tensors, sparse.REQUIRED)
    sparse.check_shapes(problem := sparse.Problem(sparse.Tensors(*infos), chosen))
    return problem
