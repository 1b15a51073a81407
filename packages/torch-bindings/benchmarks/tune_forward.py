"""Checks and times the forward kernels with other tiles, and other constants in their rules.

Without a GPU it only compiles the candidates, so that a GPU host can be given the kernel cache.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch

import cute_core
from benchmarks.attention_cases import dense, ragged
from benchmarks.case import Call, Case, serving_lengths
from benchmarks.latent_cases import mla
from benchmarks.timing import WrongResultError, measure
from cute_core.operation import forget_plans
from cute_core.runtime.architectures import ARCHITECTURES
from cute_core.runtime.gpus import get_device
from cute_core.runtime.spec import Spec
from cute_fmha_prefill.decode import heuristics as decode_heuristics
from cute_fmha_prefill.forward import heuristics, plan
from cute_mla_decode import heuristics as latent_heuristics
from cute_mla_decode.dense import plan as latent_plan

BF16, FP8 = "bfloat16", "float8_e4m3fn"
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
    for batch, median in ((6, 6000), (40, 1500), (200, 500), (12, 900), (60, 300))
]
SHORT_STEPS: Shapes = [
    partial(dense, batch, 1, keys, (heads, heads // 8), causal=False, page=16)
    for batch, keys in ((1, 3000), (1, 12000), (3, 6000), (12, 1500))
    for heads in (8, 40)
]
DRAFTS: Shapes = [
    partial(dense, batch, tokens, keys, (32, 8), page=16)
    for batch, keys in ((1, 3000), (3, 6000), (12, 1500), (40, 900))
    for tokens in (7, 11)
]
SHORT_PROMPTS: Shapes = [
    partial(dense, 1, tokens, tokens, (24, 6), page=16) for tokens in (200, 450, 900, 1300)
]
SHORT_CHUNKS: Shapes = [
    partial(dense, batch, 24, keys, (32, 8)) for batch in (2, 40) for keys in (400, 900, 1800)
]
CHUNKS: Shapes = [
    partial(ragged, [16] * batch, serving_lengths(batch, median, 65536), page=64)
    for batch, median in ((6, 6000), (40, 1500))
]
LATENT: Shapes = [
    partial(mla, serving_lengths(batch, median, 65536), heads, tokens)
    for batch, median in ((10, 6000), (100, 2000))
    for heads, tokens in ((64, 1), (128, 1), (128, 3))
]


SHORT_LATENT: Shapes = [
    partial(mla, [keys], heads) for keys in (3000, 7000, 20000) for heads in (16, 64, 128)
]


class Choice(NamedTuple):
    name: str
    patches: dict[str, Any]  # context managers, by the value that they try; the usual one first
    shapes: Shapes
    specs: list[Spec]


def heuristic(arch: str, module: ModuleType, name: str, shapes: Shapes, *values: Any) -> Choice:
    usual = module.HEURISTICS[arch]
    patches = {
        str(value): mock.patch.dict(module.HEURISTICS, {arch: usual._replace(**{name: value})})
        for value in (getattr(usual, name), *values)
    }
    return Choice(name, patches, shapes, [])


def fields(name: str, module: ModuleType, usual: Any, shapes: Shapes, *changes: Any) -> Choice:
    """Changes to the config of the `usual` spec, which `module.kernel_spec` then always gives."""
    specs = [usual, *(replace(usual, config=replace(usual.config, **x)) for x in changes)]
    labels = [", ".join(f"{key} {value}" for key, value in x.items()) for x in changes]
    patches = [mock.patch.object(module, "kernel_spec", return_value=spec) for spec in specs]
    return Choice(name, dict(zip(["usual", *labels], patches, strict=True)), shapes, specs)


def tiles(arch: str, dtype: str, dims: tuple[int, int], *changes: dict[str, int]) -> Choice:
    name = f"tiles-{'fp8' if dtype == FP8 else 'bf16'}-{dims[0]}"
    usual = plan.kernel_spec(arch, dtype, *dims, ragged=False, large_tile_m=True)
    return fields(name, plan, usual, prompts(dims, dtype == FP8), *changes)


def hopper_tiles(arch: str) -> Iterator[Choice]:
    def sized(dtype: str, dims: tuple[int, int], *sizes: tuple[int, int, int]) -> Choice:
        names = "tile_m", "tile_n", "kv_stages"
        return tiles(arch, dtype, dims, *(dict(zip(names, x, strict=True)) for x in sizes))

    yield sized(BF16, (64, 64), (192, 128, 2), (192, 96, 3), (128, 128, 3))
    yield sized(BF16, (96, 96), (192, 80, 2), (128, 128, 2))
    yield sized(BF16, (128, 128), (192, 80, 2), (192, 64, 3), (128, 128, 2))
    yield sized(BF16, (192, 128), (128, 96, 2), (128, 80, 3))
    yield sized(BF16, (192, 192), (128, 80, 2), (128, 64, 3))
    yield sized(BF16, (256, 256), (128, 64, 2))
    yield sized(FP8, (64, 64), (192, 96, 3), (128, 224, 2))
    yield sized(FP8, (128, 128), (192, 96, 2), (192, 64, 3), (128, 128, 2))
    yield sized(FP8, (256, 256), (128, 64, 2))


def blackwell_tiles(arch: str) -> Iterator[Choice]:
    """Tensor memory fixes the tile sizes. That leaves CTA pairs, and the depth of the rings."""
    yield tiles(arch, BF16, (128, 128), {"ctas": 2}, {"ctas": 2, "kv_stages": 4})
    yield tiles(arch, BF16, (64, 64), {"kv_stages": 2}, {"kv_stages": 4})
    yield tiles(arch, FP8, (128, 128), {"kv_stages": 2}, {"kv_stages": 4})


def choices(arch: str) -> Iterator[Choice]:
    """Those that need no other kernel come first, as only a new kernel is likely to hang."""
    decode = partial(heuristic, arch, decode_heuristics)
    yield decode("sm_gbps", SHORT_STEPS, 25, 38, 70)
    yield decode("shortest_split", SHORT_STEPS, 1, 8)
    yield decode("reread_bytes", DRAFTS, 0, 40 * 10**6, 160 * 10**6)
    yield decode("few_tiles", DRAFTS, 0, 1)
    yield decode("many_tiles", DRAFTS, 0.5, 8)
    yield decode("tile_overhead", STEPS, 1, 6)
    yield decode("aligned_share", STEPS, 0, 10, 40)
    yield decode("aligned_slack", STEPS, 2, 24)
    yield decode("idle_share", STEPS, 0, 1 / 4)
    yield decode("mixed_percent", mixed(64), 60, 100)
    latent = partial(heuristic, arch, latent_heuristics)
    yield latent("rows_per_load", LATENT, 0, 100, 300)
    yield latent("few_blocks", SHORT_LATENT, 0, 4)
    forward = partial(heuristic, arch, heuristics)
    yield forward("large_tile_cost", FEW_ROUNDS + prompts(), 0, 0.8, 1.0, math.inf)
    yield forward("uneven_tail", FEW_ROUNDS, 0, 0.6, 1)
    yield forward("static_rounds", FEW_ROUNDS, 1, 4)
    yield forward("few_keys", SHORT_CHUNKS, 256, 512, 2048)
    yield forward("short_keys", SHORT_PROMPTS, 0, 512, 2048)
    yield forward("keys_per_query", mixed(None), 2, 64, 256)
    yield forward("l2_share", prompts(), 0.15, 0.6, 1)
    yield forward("decode_cost", mixed(64), 0.6, 0.9, 1.15, 1.4)
    yield forward("slow_decode_cost", mixed(1), 0.8, 1.4)
    yield forward("cta_groups", CHUNKS, (4, 2, 1), (2, 1), (1,))
    yield forward("late_keys", mixed(64), 0, 1 << 20)
    yield forward("split_overhead", CHUNKS, 2, 4)

    is_hopper = ARCHITECTURES[arch].family == "sm90"
    changes = [{"overhead": 1}, {"overhead": 6}, *[{"l2_prefetch_keys": 64}] * is_hopper]
    usual = latent_plan.kernel_spec(arch, BF16, rows=128, gathers=False)
    yield fields("latent", latent_plan, usual, LATENT, *changes)
    yield from hopper_tiles(arch) if is_hopper else blackwell_tiles(arch)


def call_with(patch: Any, ours: Call) -> Call:
    """It plans every time, which costs nothing in a graph's replay."""

    def call() -> Any:
        forget_plans()
        with patch:
            return ours()

    return call


def time_shape(choice: Choice, case: Case) -> dict[str, float]:
    """Speeds relative to the usual value's, whose results the tests hold to float64.

    A value whose result differs, or that cannot run, gets NaN.
    """
    assert case.ours
    calls = {name: call_with(patch, case.ours) for name, patch in choice.patches.items()}
    forget_plans()
    expected = case.ours().float()

    def checked(call: Call) -> Call:
        if not (call() - expected).norm() <= LIMIT * expected.norm():
            raise WrongResultError("its result is not the usual one")
        return call

    times, absent = measure(Case(0, 0, {name: partial(checked, x) for name, x in calls.items()}))
    for name, why in absent.items():
        print(f"FAILED: {choice.name} with {name} {why}", flush=True)
    usual = times.get(next(iter(calls)), math.nan)
    return {name: usual / times.get(name, math.nan) for name in calls}


def tune(choice: Choice) -> bool:
    """Prints its table, and says whether every value gave the right result."""
    torch.manual_seed(0)
    columns = [time_shape(choice, make()) for make in choice.shapes]
    print(f"\n{choice.name}: the usual value first; mean speed, then each shape's")
    for name in choice.patches:
        speeds = [column[name] for column in columns]
        cells = (f"{speed:5.2f}" for speed in speeds)
        print(f"{name:44}{math.prod(speeds) ** (1 / len(speeds)):6.3f} |", *cells, flush=True)
    return not any(math.isnan(speed) for column in columns for speed in column.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="of choices, such as tiles; default all")
    parser.add_argument("--arch", choices=ARCHITECTURES, default="sm_90a", help="without a GPU")
    options, has_gpu = parser.parse_args(), torch.cuda.is_available()
    arch = get_device(torch.cuda.current_device()).arch if has_gpu else options.arch
    chosen = [x for x in choices(arch) if x.name.startswith(tuple(options.prefixes) or "")]
    cute_core.precompile(spec for choice in chosen for spec in choice.specs)
    if not has_gpu:
        print("No GPU was found: compiled the candidates, and skipped the rest.")
        return
    print(torch.cuda.get_device_name())
    if failed := [choice.name for choice in chosen if not tune(choice)]:
        raise SystemExit(f"Some values failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
