"""The warps that rewrite blocks of an FP8 cache in place, between their loads and the products."""

from typing import Any

import cutlass
from cutlass import Int32, cute

from cute_core.device.pipeline import Pipeline
from cute_core.device.sm90.fp8_values import transpose
from cute_core.device.upconvert import upconvert
from cute_core.ptx import Value

from ..config import ForwardConfig
from ..params import Params
from .worker import Worker


class Converter(Worker):
    raw: tuple[Pipeline, ...]  # for each of `spec.converted`

    @classmethod
    def of(
        cls: Any, config: ForwardConfig, params: Params, pipelines: dict[str, Pipeline]
    ) -> "Converter":
        """This takes the raw rings out of `pipelines`."""
        raw = tuple(pipelines.pop(f"raw_{name}") for name in config.converted)
        shared = (pipelines[name] for name in ("tiles", "q", "k", "v", "missing"))
        return cls(config, params, *shared, raw=raw)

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
        config, warps = self.config, self.config.warp_layout.role("convert").warps
        share, keys = (cute.arch.warp_idx() - warps.start, len(warps)), config.tile_n
        shapes = {
            "k": (keys // config.ctas, config.qk_dim),
            "v": (keys, config.v_dim // config.ctas),
        }
        for name, raw in zip(config.converted, self.raw, strict=True):
            raw.wait(step)
            if config.upconverts:
                upconvert(raw.buffer(step), *shapes[name], (config.kv_dtype, config.dtype), *share)
            else:
                transpose(raw.buffer(step), *shapes[name], *share, config.reads_ahead)
            cute.arch.fence_proxy("async.shared", space="cta")
            getattr(self, name).publish(step)
