"""The warps that rewrite blocks of an FP8 cache in place, between their loads and the products."""

from typing import Any

import cutlass
from cutlass import Int32, cute

from cute_core.pipeline import Ring
from cute_core.ptx import Value
from cute_core.sm90.fp8_values import transpose
from cute_core.widen import widen

from .params import Params
from .spec import PrefillSpec
from .worker import Worker


class Converter(Worker):
    raw: tuple[Ring, ...]  # for each of `spec.converted`

    @classmethod
    def of(cls: Any, spec: PrefillSpec, params: Params, rings: dict[str, Ring]) -> "Converter":
        """This takes the raw rings out of `rings`."""
        raw = tuple(rings.pop(f"raw_{name}") for name in spec.converted)
        shared = (rings[name] for name in ("tiles", "q", "k", "v", "missing"))
        return cls(spec, params, *shared, raw=raw)

    @cute.jit
    def run(self) -> None:
        number, step = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            for _block in cutlass.range(tile.blocks.last - tile.blocks.first + 1, unroll=1):
                self.convert(step)
                step += 1
            number += 1
            tile = self.receive(number)

    def convert(self, step: Value) -> None:
        spec, warps = self.spec, self.spec.team.role("convert").warps
        share, keys = (cute.arch.warp_idx() - warps.start, len(warps)), spec.block_keys
        shapes = {"k": (keys // spec.ctas, spec.qk_dim), "v": (keys, spec.v_dim // spec.ctas)}
        for name, raw in zip(spec.converted, self.raw, strict=True):
            raw.wait(step)
            if spec.widens:
                widen(raw.buffer(step), *shapes[name], (spec.kv_dtype, spec.dtype), *share)
            else:
                transpose(raw.buffer(step), *shapes[name], *share, spec.reads_ahead)
            cute.arch.fence_proxy("async.shared", space="cta")
            getattr(self, name).publish(step)
