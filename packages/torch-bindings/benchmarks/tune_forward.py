"""Checks and times the forward kernels with other tiles, and other constants in their rules.

Without a GPU it only compiles the candidates, so that a GPU host can be given the kernel cache.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch

import cute_core
from benchmarks.attention_cases import dense, ragged
from benchmarks.case import Call, Case, serving_lengths
from benchmarks.latent_cases import mla
from benchmarks.timing import measure
from cute_attention._ops import eager as _eager
from cute_core.runtime.spec import Spec
from cute_fmha_prefill.forward import params_builder as layout
from cute_fmha_prefill.forward import plan
from cute_mla_decode.dense import plan as latent

ARCH, BF16, FP8 = "sm_90a", "bfloat16", "float8_e4m3fn"
LIMIT = 4e-2
Shapes = list[Callable[[], Case]]


def prompts(dims: tuple[int, int] = (128, 128), fp8: bool = False) -> Shapes:
    shapes = (1, 12000, (24, 8), True), (2, 6000, (16, 16), False), (12, 1500, (32, 8), True)
    return [partial(dense, b, n, n, heads, dims, causal=c, fp8=fp8) for b, n, heads, c in shapes]


def mixed(page: int | None) -> Shapes:
    def make(chunk: int, context: int, steps: int, median: int) -> Case:
        keys = [context, *serving_lengths(steps, median, 65536)]
        return ragged([chunk] + [1] * steps, keys, page)

    return [partial(make, *shape) for shape in MIXED]


FEW_ROUNDS: Shapes = [
    partial(dense, 1, tokens, keys, (heads, heads // 4), causal=causal)
    for tokens, keys, causal in ((1500, 1500, True), (3000, 3000, True), (700, 9000, False))
    for heads in (16, 28, 48)
]
MIXED = (
    (1500, 6000, 48, 3000),
    (3000, 3000, 100, 2000),
    (700, 20000, 30, 6000),
    (2300, 7000, 56, 5000),
    (4000, 12000, 40, 3000),
)
STEPS: Shapes = [
    partial(ragged, [1] * batch, serving_lengths(batch, median, 65536), page=64)
    for batch, median in ((6, 6000), (40, 1500), (200, 500))
]
SHORT_STEPS: Shapes = [
    partial(dense, batch, 1, keys, (32, 8), causal=False)
    for batch in (2, 40)
    for keys in (400, 900, 1800)
]
LATENT: Shapes = [
    partial(mla, serving_lengths(batch, median, 65536), heads, tokens)
    for batch, median in ((10, 6000), (100, 2000))
    for heads, tokens in ((64, 1), (128, 1), (128, 3))
]


class Choice(NamedTuple):
    """Values to try for a module's attribute."""

    name: str
    module: ModuleType
    attribute: str
    values: dict[str, Any]
    shapes: Shapes
    specs: list[Spec]


def constant(module: ModuleType, name: str, shapes: Shapes, *values: Any) -> Choice:
    tried = {str(value): value for value in (getattr(module, name), *values)}
    return Choice(name, module, name, tried, shapes, [])


def fields(
    name: str, module: ModuleType, kind: tuple[Any, ...], shapes: Shapes, *changes: dict[str, int]
) -> Choice:
    """Changes to the specs that `module.kernel_spec` makes, of which `kind` names one."""
    usual = module.kernel_spec(ARCH, *kind)
    specs = [usual, *(replace(usual, **change) for change in changes)]
    labels = [", ".join(f"{key} {value}" for key, value in x.items()) for x in changes]
    makers = [lambda *_, spec=spec: spec for spec in specs]
    tried = dict(zip(["usual", *labels], makers, strict=True))
    return Choice(name, module, "kernel_spec", tried, shapes, specs)


def tiles(dtype: str, dims: tuple[int, int], *sizes: tuple[int, int, int]) -> Choice:
    """Rows, keys and stages of keys, beside those of the tall tile."""
    changes = (dict(zip(("tile_m", "tile_n", "kv_stages"), x, strict=True)) for x in sizes)
    name = f"tiles-{'fp8' if dtype == FP8 else 'bf16'}-{dims[0]}"
    kind = dtype, *dims, False, True, None, "", True
    return fields(name, plan, kind, prompts(dims, dtype == FP8), *changes)


def choices() -> Iterator[Choice]:
    yield tiles(BF16, (64, 64), (192, 128, 2), (192, 96, 3), (128, 128, 3))
    yield tiles(BF16, (96, 96), (192, 80, 2), (128, 128, 2))
    yield tiles(BF16, (128, 128), (192, 80, 2), (192, 64, 3), (128, 128, 2))
    yield tiles(BF16, (192, 128), (128, 96, 2), (128, 80, 3))
    yield tiles(BF16, (192, 192), (128, 80, 2), (128, 64, 3))
    yield tiles(BF16, (256, 256), (128, 64, 2))
    yield tiles(FP8, (64, 64), (192, 96, 3), (128, 224, 2))
    yield tiles(FP8, (128, 128), (192, 96, 2), (192, 64, 3), (128, 128, 2))
    yield tiles(FP8, (256, 256), (128, 64, 2))
    yield constant(plan, "_TALL_COST", FEW_ROUNDS + prompts(), 0, 0.8, 1.0, math.inf)
    yield constant(plan, "_UNEVEN_TAIL", FEW_ROUNDS, 0, 0.6, 1)
    yield constant(plan, "_DEALT_ROUNDS", FEW_ROUNDS, 1, 4)
    yield constant(plan, "_FEW_KEYS", SHORT_STEPS, 256, 1024, 2048)
    yield constant(plan, "_KEYS_PER_QUERY", mixed(None), 2, 64, 256)
    yield constant(layout, "_L2_SHARE", prompts(), 0.15, 0.6, 1)
    yield constant(layout, "_STEP_COST", mixed(64), 0.6, 0.9, 1.15)
    yield constant(layout, "_SAFE_STEP_COST", mixed(1), 0.8, 1.4)
    yield constant(layout, "_GANGS", STEPS, (4, 2, 1), (2, 1), (1,))
    yield constant(layout, "_OVERHEAD", STEPS, 2, 4)
    yield constant(latent, "_ROWS_PER_LOAD", LATENT, 0, 100, 300)
    changes = {"overhead": 1}, {"overhead": 6}, {"l2_prefetch_keys": 64}
    yield fields("latent", latent, (BF16, 128, False), LATENT, *changes)


def call_with(choice: Choice, value: Any, ours: Call) -> Call:
    """It keeps its own plans."""
    plans: dict[Any, Any] = {}

    def call() -> Any:
        with (
            mock.patch.object(choice.module, choice.attribute, value),
            mock.patch.object(_eager.attention, "_known", plans),
            mock.patch.object(_eager.mla_decode, "_known", plans),
        ):
            return ours()

    return call


def time_shape(choice: Choice, case: Case) -> dict[str, float]:
    """Speeds relative to the usual value's, whose results the tests hold to float64."""
    assert case.ours
    calls = {name: call_with(choice, value, case.ours) for name, value in choice.values.items()}
    expected = case.ours().float()
    for name, call in calls.items():
        if not (call() - expected).norm() <= LIMIT * expected.norm():
            raise SystemExit(f"{choice.name} is wrong with {name}")
    makers: dict[str, Any] = {name: lambda call=call: call for name, call in calls.items()}
    times, _ = measure(Case(0, 0, makers))
    return {name: times[next(iter(calls))] / time for name, time in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="of choices, such as tiles; default all")
    prefixes = tuple(parser.parse_args().prefixes) or ""
    chosen = [choice for choice in choices() if choice.name.startswith(prefixes)]
    cute_core.precompile(spec for choice in chosen for spec in choice.specs)
    if not torch.cuda.is_available():
        print("No GPU was found: compiled the candidates, and skipped the rest.")
        return
    for choice in chosen:
        torch.manual_seed(0)
        columns = [time_shape(choice, make()) for make in choice.shapes]
        print(f"\n{choice.name}, on {torch.cuda.get_device_name()}: mean speed, then each shape's")
        for name in choice.values:
            speeds = [column[name] for column in columns]
            cells = (f"{speed:5.2f}" for speed in speeds)
            print(f"{name:44}{geometric_mean(speeds):6.3f} |", *cells, flush=True)


if __name__ == "__main__":
    main()
