"""The forward kernels, as the cache knows them."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import cute_schedulers
from cute_core import Record
from cute_core.attention.combine.spec import Combine
from cute_core.attention.invariant.spec import FoldPartials
from cute_core.attention.mask import UNBOUNDED
from cute_core.attention.variants import Variants
from cute_core.attention.variants.arguments import example
from cute_core.attention.variants.binding import programs_of
from cute_core.runtime.gpus import Device
from cute_core.runtime.spec import Block, ConfiguredSpec, Spec
from cute_core.runtime.tensors import TensorInfo

from ..block_lists import list_specs
from ..block_lists.spec import ANY_MASK
from ..block_mask import BlockMask, program_with
from ..decode import decode_specs
from ..operation import Attention
from .config import ForwardConfig
from .heuristics import choose_config
from .params_builder import make_params


@dataclass(frozen=True)
class FmhaForward(ConfiguredSpec):
    config: ForwardConfig

    home = __name__  # so `trace` runs `kernel/sm90/kernel.py` or its SM100 twin

    @property
    def block(self) -> Block:
        return super().block._replace(chained=self.config.follows_decode)

    def example(self) -> Record:
        config = self.config
        q, kv, out = (
            TensorInfo.contiguous((1, 1, 1, config.qk_dim), dtype)
            for dtype in (config.dtype, config.kv_dtype, config.out_dtype)
        )
        mask = ANY_MASK if config.block_sparse else {}
        call = Attention(q=q, k=kv, v=kv, out=out, variant=example(config.variant), **mask)
        return make_params(config, call, Device.any_of(self.arch))

    @classmethod
    def sources(cls) -> tuple[Path, ...]:
        here = Path(__file__).parent
        siblings = map(here.with_name, ("block_lists", "descales.py"))
        return here, *siblings, Path(cute_schedulers.__file__).parent


def kernel_spec(
    arch: str, dtype: str, head_dim: int, value_dim: int, **choices: Any
) -> FmhaForward:
    """A kernel that does not split keys. The `choices` are those of `choose_config`."""
    return FmhaForward(arch, choose_config(arch, dtype, head_dim, value_dim, **choices))


def split_kv_specs(
    arch: str, dtype: str, head_dim: int, value_dim: int, **choices: Any
) -> tuple[FmhaForward, Combine]:
    """The split-KV kernel, and the combine kernel after it."""
    config = choose_config(arch, dtype, head_dim, value_dim, paged=True, **choices)
    attend = FmhaForward(arch, config.split_kv_form())
    return attend, Combine.after(arch, config.out_dtype, config.variant)


def invariant_specs(
    arch: str, dtype: str, head_dim: int, value_dim: int, **choices: Any
) -> tuple[FmhaForward, Combine]:
    """The form of the split-KV kernel for `batch_invariant`, and the fold kernel after it."""
    config = split_kv_specs(arch, dtype, head_dim, value_dim, **choices)[0].config.invariant_form()
    return FmhaForward(arch, config), FoldPartials.after(arch, config.out_dtype, config.variant)


def block_sparse_spec(
    arch: str, dtype: str, head_dim: int, value_dim: int, block_keys: int, rows: int, **choices: Any
) -> FmhaForward:
    """For a block mask with such key blocks, in which at most so many `rows` share a list."""
    config = choose_config(arch, dtype, head_dim, value_dim, paged=True, **choices)
    return FmhaForward(arch, config.block_sparse_form(block_keys, rows))


def _block_mask_specs(
    shape: tuple[str, str, int, int], fixed: dict[str, Any], block_queries: int, block_keys: int
) -> list[Spec]:
    forms = product((block_queries, UNBOUNDED), (False, True))  # with and without GQA
    return [
        *(block_sparse_spec(*shape, block_keys, rows, gathers=x, **fixed) for rows, x in forms),
        *decode_specs(*shape, block_sparse=True, **fixed),
        *list_specs(shape[0]),
    ]


def kernel_specs(
    arch: str,
    *,
    dtype: str,
    head_dim: int,
    value_dim: int | None = None,
    kv_dtype: str | None = None,
    variant: Variants | None = None,
    block_mask: BlockMask | None = None,
) -> list[Spec]:
    """Every kernel that calls with these dtypes, head dims and this variant can need.

    Of a `block_mask`, only the block size and the predicate matter.
    """
    shape = arch, dtype, head_dim, head_dim if value_dim is None else value_dim
    found: list[Spec] = []
    for program in programs_of(variant):
        fixed: dict[str, Any] = {"kv_dtype": kv_dtype, "variant": program}
        if block_mask is not None:
            fixed["variant"] = program_with(block_mask, program)
            found += _block_mask_specs(shape, fixed, *block_mask.block_size)
            continue
        for large, has_lse in product((False, True), (True, False)):
            form: dict[str, Any] = fixed | {"large_tile_m": large, "has_lse": has_lse}
            for ragged, masked in product((False, True), repeat=2):
                found += [kernel_spec(*shape, ragged=ragged, masked=masked, **form)]
            found += [kernel_spec(*shape, paged=True, gathers=x, **form) for x in (False, True)]
        for ragged, masked in product((False, True), repeat=2):
            found += [kernel_spec(*shape, short=True, ragged=ragged, masked=masked, **fixed)]
        found += [kernel_spec(*shape, short=True, paged=True, **fixed)]
        found += decode_specs(*shape, **fixed)
        for specs in (invariant_specs, split_kv_specs):
            by_tma, combine = specs(*shape, **fixed)
            by_threads, _ = specs(*shape, gathers=True, **fixed)
            found += [by_tma, by_threads, combine]
    return list(dict.fromkeys(found))
