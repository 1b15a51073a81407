"""Checks and times the backward pass with other tiles and orders than its usual ones.

Without a GPU it only compiles the candidates, so that a GPU host can be given the kernel cache.
"""

import argparse
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import torch

import cute_core
from benchmarks.case import Call, Case, causal_scores
from benchmarks.timing import measure
from cute_attention import attention
from cute_attention._runtime.describe import infos_of
from cute_attention._runtime.launching import gpu_of
from cute_core.runtime.launch import launcher
from cute_fmha_prefill.backward import params_builder as layout
from cute_fmha_prefill.backward.config import BackwardConfig
from cute_fmha_prefill.backward.operation import REQUIRED, Problem, Tensors
from cute_fmha_prefill.backward.plan import head_dims, kernel_spec, plan, with_ends


class Shape(NamedTuple):
    batch: int
    tokens: int
    heads: tuple[int, int]
    causal: bool = True
    deterministic: bool = False


SHAPES = {
    "6k full": Shape(2, 6000, (16, 16), causal=False),
    "12k GQA": Shape(1, 12000, (32, 8)),
    "3k": Shape(6, 3000, (24, 24)),
    "1k GQA": Shape(16, 1000, (32, 8)),
    "12k GQA, same bits": Shape(1, 12000, (32, 8), deterministic=True),
}
#: Values to try for the constants of `layout`.
ORDERS = [("_L2_SHARE", (0.2, 0.4, 1.0, 2.0)), ("_PACKS_IN_L2", (0, 1, 1000))]
LIMIT = 1e-2


def candidates(usual: BackwardConfig) -> Iterator[BackwardConfig]:
    """Shorter steps leave room for more stages. Blackwell's steps have one length."""
    shorter = (0, 32 if usual.tile_m > 96 else 16) if usual.arch == "sm_90a" else (0,)
    sums = usual.dq_stages
    stages = (2, 1, sums), (3, 1, sums), (2, 2, sums), (3, 2, sums), (2, 1, 2 * sums)
    for less, (q, kv, adds) in product(shorter, stages):
        spec = replace(usual, tile_m=usual.tile_m - less)
        spec = replace(spec, q_stages=q, kv_stages=kv, dq_stages=adds)
        with suppress(ValueError):  # it does not fit shared memory
            if spec.warp_layout and spec != usual:
                yield spec


class Backward:
    """One call's tensors."""

    def __init__(self, shape: Shape, dims: tuple[int, int], device: str = "cuda") -> None:
        (heads, key_heads), causal = shape.heads, shape.causal
        sides = (heads, dims[0]), (key_heads, dims[0]), (key_heads, dims[1]), (heads, dims[1])
        q, k, v, grad_out = (torch.randn(*shape[:2], *x, device=device).bfloat16() for x in sides)
        out, lse = attention(q, k, v, causal=causal, return_lse=True)
        self.gradients = [torch.empty_like(x) for x in (q, k, v)]
        grad_q, grad_k, grad_v = self.gradients
        self.tensors = Tensors(q, k, v, out, grad_out, grad_q, grad_k, grad_v, lse)
        infos = Tensors(*infos_of(Tensors._fields, self.tensors, REQUIRED))
        self.problem = Problem(infos, causal, None, None, shape.deterministic)
        scores = causal_scores(shape.tokens, shape.tokens) if causal else shape.tokens**2
        self.flops = shape.batch * heads * scores * (6 * dims[0] + 4 * dims[1])
        self.expected = self.result(self.call())

    def call(self, spec: BackwardConfig | None = None, kernels: int = 3) -> Call:
        q = self.tensors.q
        launches, offsets, size = plan(self.problem, gpu_of(q), spec)
        run = launcher(launches[0], gpu_of(q), *launches[1:kernels])
        workspace = q.new_empty(size, dtype=torch.uint8)
        own = [0 if x is None else x.data_ptr() for x in self.tensors]
        return lambda: run(
            (*own, *(workspace.data_ptr() + offset for offset in offsets)),
            torch.cuda.current_stream().cuda_stream if q.is_cuda else 0,
        )

    def result(self, call: Call) -> list[torch.Tensor]:
        for x in self.gradients:
            x.fill_(math.nan)
        call()
        return [x.float() for x in self.gradients]

    def agrees(self, call: Call) -> bool:
        """With the usual kernel, which the tests hold to float64."""
        pairs = zip(self.result(call), self.expected, strict=True)
        return all((x - usual).norm() <= LIMIT * usual.norm() for x, usual in pairs)

    def choices(self, usual: BackwardConfig) -> Iterator[tuple[str, Call]]:
        yield f"usual: {label(usual)}", self.call()
        for spec in candidates(usual):
            yield label(spec), self.call(spec)
        for name, value in ((name, value) for name, values in ORDERS for value in values):
            with mock.patch.object(layout, name, value):
                call = self.call()
            yield f"{name} = {value}", call


def label(spec: BackwardConfig) -> str:
    stages = f"q {spec.q_stages}, kv {spec.kv_stages}, sums {spec.dq_stages}"
    return f"{spec.tile_m} queries; stages {stages}"


def time_shape(shape: Shape, usual: BackwardConfig) -> dict[str, str]:
    """A column of the table. All its calls are timed in turn, so they share the GPU's clock."""
    backward = Backward(shape, (usual.qk_dim, usual.v_dim))
    calls = dict(backward.choices(usual))
    wrong = [name for name, call in calls.items() if not backward.agrees(call)]
    timed = calls | {"first": backward.call(kernels=1), "two": backward.call(kernels=2)}
    makers: dict[str, Any] = {name: lambda call=call: call for name, call in timed.items()}
    times, _ = measure(Case(0, 0, makers))
    rates = {name: f"{backward.flops / times[name] / 1e6:.0f}" for name in calls}
    parts = times["first"], times["two"] - times["first"], times[next(iter(calls))] - times["two"]
    split = {"usual, µs before + main + after": " + ".join(f"{x:.0f}" for x in parts)}
    return rates | dict.fromkeys(wrong, "WRONG") | split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dims", nargs="*", type=int, default=[128, 64], help="of the keys")
    wanted, has_gpu = parser.parse_args().dims, torch.cuda.is_available()
    arch = gpu_of(torch.empty(0, device="cuda")).arch if has_gpu else "sm_90a"
    usuals = [kernel_spec(arch, "bfloat16", *x) for x in head_dims(arch) if x[0] in wanted]
    cute_core.precompile(x for usual in usuals for x in (*with_ends(usual), *candidates(usual)))
    if not has_gpu:
        print("No GPU was found: compiled the candidates, and skipped the rest.")
        return
    for usual in usuals:
        torch.manual_seed(0)
        columns = [time_shape(shape, usual) for shape in SHAPES.values()]
        print(f"\nDims {usual.qk_dim}/{usual.v_dim} on {torch.cuda.get_device_name()}")
        print(f"| Backward, TFLOPS | {' | '.join(SHAPES)} |\n|---|{'---:|' * len(SHAPES)}")
        for name in columns[0]:
            print(f"| {name} | {' | '.join(column[name] for column in columns)} |", flush=True)


if __name__ == "__main__":
    main()
