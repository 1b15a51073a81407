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
from cute_attention._runtime.describe import describe
from cute_attention._runtime.launching import gpu_of
from cute_fmha_prefill.backward import AttentionBackward, configs
from cute_fmha_prefill.backward.config import BackwardConfig
from cute_fmha_prefill.backward.heuristics import HEURISTICS
from cute_fmha_prefill.backward.kernel.sm90 import BackwardSm90
from cute_fmha_prefill.backward.plan import plan
from cute_fmha_prefill.backward.spec import specs_of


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
#: Values to try for the heuristics.
ORDERS = [
    ("l2_share", (0.2, 0.4, 1.0, 2.0)),
    ("packs_in_l2", (0, 1, 1000)),
    ("keys_without_clearing", (0, 1 << 20)),
]
LIMIT = 1e-2


def candidates(usual: BackwardConfig) -> Iterator[BackwardConfig]:
    """Shorter steps leave room for more stages. Blackwell's steps have one length."""
    stages = [replace(usual, q_stages=q, kv_stages=kv) for q, kv in product((2, 3), (1, 2))]
    shorter = [0]
    if isinstance(usual, BackwardSm90):
        stages.append(replace(usual, q_stages=2, kv_stages=1, dq_stages=2 * usual.dq_stages))
        shorter.append(32 if usual.tile_m > 96 else 16)
    for less, staged in product(shorter, stages):
        config = replace(staged, tile_m=usual.tile_m - less)
        with suppress(ValueError):  # it does not fit shared memory
            if config.warp_layout and config != usual:
                yield config


class Backward:
    """One call's tensors."""

    def __init__(self, shape: Shape, dims: tuple[int, int], device: str = "cuda") -> None:
        (heads, key_heads), causal = shape.heads, shape.causal
        sides = (heads, dims[0]), (key_heads, dims[0]), (key_heads, dims[1]), (heads, dims[1])
        q, k, v, grad_out = (torch.randn(*shape[:2], *x, device=device).bfloat16() for x in sides)
        out, lse = attention(q, k, v, causal=causal, return_lse=True)
        self.gradients = [torch.empty_like(x) for x in (q, k, v)]
        grad_q, grad_k, grad_v = self.gradients
        given = AttentionBackward(q=q, k=k, v=v, out=out, lse=lse, grad_out=grad_out)
        given = given.replace(grad_q=grad_q, grad_k=grad_k, grad_v=grad_v)
        self.tensors = given.given()
        self.described = describe(given.replace(causal=causal, deterministic=shape.deterministic))
        scores = causal_scores(shape.tokens, shape.tokens) if causal else shape.tokens**2
        self.flops = shape.batch * heads * scores * (6 * dims[0] + 4 * dims[1])
        self.expected = self.result(self.call())

    def call(self, config: BackwardConfig | None = None, kernels: int = 3) -> Call:
        q = self.tensors["q"]
        planned = plan(self.described, gpu_of(q), config)
        tensors = self.tensors | {
            "workspace": q.new_empty(planned.workspace_bytes, dtype=torch.uint8)
        }
        planned = planned._replace(launches=planned.launches[:kernels])
        run = planned.bind(gpu_of(q), list(tensors), aligned={}).ready()
        return lambda: run(
            [x.data_ptr() for x in tensors.values()],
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
        for config in candidates(usual):
            yield label(config), self.call(config)
        for name, value in ((name, value) for name, values in ORDERS for value in values):
            changes: Any = {name: value}
            with mock.patch.dict(
                HEURISTICS, {usual.arch: HEURISTICS[usual.arch]._replace(**changes)}
            ):
                call = self.call()
            yield f"{name} = {value}", call


def label(config: BackwardConfig) -> str:
    stages = (f"{x} {name}" for name, x in vars(config).items() if name.endswith("_stages"))
    return f"{config.tile_m} queries, {', '.join(stages)}"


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
    split = {"usual, µs preprocess + main + postprocess": " + ".join(f"{x:.0f}" for x in parts)}
    return rates | dict.fromkeys(wrong, "WRONG") | split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dims", nargs="*", type=int, default=[128, 64], help="of the keys")
    wanted, has_gpu = parser.parse_args().dims, torch.cuda.is_available()
    arch = gpu_of(torch.empty(0, device="cuda")).arch if has_gpu else "sm_90a"
    usuals = [x for x in configs(arch, "bfloat16") if x.qk_dim in wanted]
    cute_core.precompile(
        spec for usual in usuals for x in (usual, *candidates(usual)) for spec in specs_of(x)
    )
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
