"""The plans of eager calls. Options end with the `return_` flags, and no tensor is an LSE."""

import math
from typing import Any

import torch

from cute_core.attention.variants.arguments import check_lse
from cute_core.attention.variants.binding import Bound
from cute_core.runtime.tensors import TensorInfo
from cute_fmha_prefill.forward import prepared as prefill
from cute_fmha_prefill.forward.config import out_dtype
from cute_fmha_prefill.forward.operation import Tensors
from cute_mla_decode import sizes
from cute_mla_decode.dense import prepared as latent
from cute_mla_decode.dense.operation import NAMES as LATENT_NAMES
from cute_mla_decode.sparse import plan as sparse
from cute_mla_decode.sparse.operation import NAMES as SPARSE_NAMES

from .._runtime.describe import describe, describe_latent, describe_sparse
from .._runtime.launching import gpu_of, named, plan_of
from .._runtime.plans import Plan, Plans

_COUNTER = TensorInfo.contiguous((1,), "int32")
#: As `return_lse` of `attention`: with a last axis of (value, residual), for the backward pass.
PAIRED = "paired"


def _results(problem: Any, dtype: str, **wanted: bool) -> dict[str, Any]:
    """The output, and those of the numbers for each row that are `wanted`."""
    out = problem.tensors.out or TensorInfo.contiguous(problem.out_shape, dtype)
    rows = TensorInfo.contiguous(problem.out_shape[:-1], "float32")
    return {"out": out} | {name: rows if flag else None for name, flag in wanted.items()}


def _plan_attention(tensors: tuple[Any, ...], options: tuple[Any, ...], variant: Bound) -> Plan:
    causal, window, scale, batch_invariant, return_lse = options
    given = named(Tensors._fields, tensors, variant)
    problem = describe(Tensors(*tensors), causal, window, scale, batch_invariant, variant)
    check_lse(variant, return_lse)
    results = _results(problem, out_dtype(problem.tensors.q.dtype), lse=return_lse)
    if return_lse == PAIRED:
        results["lse"] = TensorInfo.contiguous((*results["lse"].shape, 2), "float32")
    problem = problem._replace(tensors=problem.tensors._replace(counter=_COUNTER, **results))
    call = prefill.prepare(problem, gpu_of(tensors[0]), allocates=True)
    return plan_of(call, given, results)


def _plan_latent(tensors: tuple[Any, ...], options: tuple[Any, ...], variant: Bound) -> Plan:
    given = named(LATENT_NAMES, tensors, variant)
    problem = describe_latent(tensors, options[:-1], variant)
    check_lse(variant, options[-1])
    results = _results(problem, sizes.out_dtype(problem.tensors.q.dtype), lse=options[-1])
    problem = problem._replace(tensors=problem.tensors._replace(**results))
    call = latent.prepare(problem, gpu_of(tensors[0]))
    return plan_of(call, given, results)


def _plan_sparse(tensors: tuple[Any, ...], options: tuple[Any, ...], variant: Bound) -> Plan:
    given = named(SPARSE_NAMES, tensors, variant)
    problem, device = describe_sparse(tensors, options[:-2]), tensors[0].device
    results = _results(problem, problem.tensors.q.dtype, lse=options[-2], max_score=options[-1])
    problem = problem._replace(tensors=problem.tensors._replace(**results))
    call, rows = sparse.prepare(problem, gpu_of(tensors[0])), problem.out_shape[:-1]
    if not options[-1]:
        return plan_of(call, given, results)
    # The kernel raises the largest scores, so they are an input too.
    plan = plan_of(call, given | {"max_score": True}, {n: results[n] for n in ("out", "lse")})

    def with_max_score(tensors: tuple[Any, ...]) -> list[Any]:
        top = torch.full(rows, -math.inf, dtype=torch.float32, device=device)
        return [*plan((*tensors[:-4], top, *tensors[-3:])), top]

    return with_max_score


attention, mla_decode, sparse_mla = map(Plans, (_plan_attention, _plan_latent, _plan_sparse))
