"""A sparse kernel's loading warps. Each gathers some of a stage's rows, and dequantises them."""

from collections.abc import Sequence

import cutlass
from cutlass import Int32, const_expr, cute

from cute_core.device.gather import Part, gather_parts, streaming
from cute_core.device.pipeline import Pipeline
from cute_core.device.rows import Rows
from cute_core.device.tma import ROW_BYTES
from cute_core.fast_math import WARP_SIZE
from cute_core.ptx import Value, asm

from ...params import Tile
from ...sizes import GROUP
from ...sparse_params import SparseParams
from ..addresses import query_address
from ..packed_fp8 import PackedFp8, rotary_to_float16
from ..topk_slots import read_slots, slot_address
from .config import CHUNK_BYTES, KEYS, PART_BYTES, ROWS, chunks
from .worker import TensorWorker

_GROUPS = PART_BYTES // 2 // GROUP  # in a stage


class SparseLoader(TensorWorker):
    params: SparseParams

    @cute.jit
    def load_latent(self) -> None:
        number, step = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            if const_expr(self.config.held_bytes):
                self._load_held_queries(tile, self.latent_item(number, step, 0))
            for _block in cutlass.range(tile.last - tile.first + 1, unroll=1):
                self._load_keys(step, self.latent_item(number + 1, step, 0))
                step += 1
            number += 1
            tile = self.receive(number)
        asm("cp.async.wait_all;")

    @cute.jit
    def load_rotary(self) -> None:
        number, step = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            for _block in cutlass.range(tile.last - tile.first + 1, unroll=1):
                self._load_rotary(step)
                step += 1
            number += 1
            tile = self.receive(number)
        asm("cp.async.wait_all;")

    @cute.jit
    def load_queries_and_values(self) -> None:
        number, step = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            self._load_queries(tile, number)
            if const_expr(self.config.ctas > 1):
                for _block in cutlass.range(tile.last - tile.first + 1, unroll=1):
                    self._load_values(step)
                    step += 1
            number += 1
            tile = self.receive(number)
        asm("cp.async.wait_all;")

    def _share(self, name: str) -> tuple[Value, int]:
        """The first of this warp's rows of a stage, and how many they are."""
        warps = self.config.warp_layout.role(name).warps
        return (cute.arch.warp_idx() - warps.start) * (KEYS // len(warps)), KEYS // len(warps)

    def _query(self, rows: Rows, tile: Tile, first: Value) -> Value:
        row = self.rank() * ROWS + first + cute.arch.lane_idx()
        return query_address(self.params, rows, tile, row)

    def _load_held_queries(self, tile: Tile, item: Value) -> None:
        first, count = self._share("latent")
        address = self._query(self.params.q_latent, tile, first)
        for part in range(self.config.parts):
            self._copy(self.latent, item + part, (first, count), address, part)

    def _load_queries(self, tile: Tile, number: Value) -> None:
        """All that tensor memory does not hold."""
        config, params, (first, count) = self.config, self.params, self._share("queries")
        latent, rotary = (self._query(q, tile, first) for q in (params.q_latent, params.q_rotary))
        target, rest = self.q.buffer(0) + first * ROW_BYTES, config.latent_bytes - config.held_bytes
        parts = (
            Part(latent, range(rest), config.held_bytes, target),
            Part(rotary, range(config.rotary_bytes), 0, target + chunks(rest) * CHUNK_BYTES),
        )
        self.q.acquire(number)
        gather_parts(parts, CHUNK_BYTES, count)
        self.q.publish_copies(number)

    def _load_keys(self, step: Value, item: Value) -> None:
        first, count = self._share("latent")
        (slot,) = read_slots(self.topk_slots, step, [self.rank() * KEYS + first], count)
        self._fill(self.latent, item, (first, count), [(slot, x) for x in range(self.config.parts)])

    def _load_values(self, step: Value) -> None:
        first, count = self._share("queries")
        slots = read_slots(self.topk_slots, step, [first, KEYS + first], count)
        self._fill(self.values, 2 * step, (first, count), [(slot, self.rank()) for slot in slots])

    def _load_rotary(self, step: Value) -> None:
        params, firsts = self.params, range(0, KEYS, WARP_SIZE)
        slots = read_slots(
            self.topk_slots, step, [self.rank() * KEYS + x for x in firsts], WARP_SIZE
        )
        start, policy = self.rotary.buffer(step), streaming(params.streams)
        self.rotary.acquire(step)
        for first, slot in zip(firsts, slots, strict=True):
            address, target = slot_address(params, params.rotary, slot), start + first * ROW_BYTES
            part = Part(address, range(self.config.rotary_bytes), 0, target, policy=policy)
            gather_parts((part,), CHUNK_BYTES, WARP_SIZE)
        if not self.config.packed or self.config.dtype == "bfloat16":
            return self.rotary.publish_copies(step)
        asm("cp.async.wait_all;")
        cute.arch.sync_warp()
        rotary_to_float16(start, KEYS)
        _publish_stores(self.rotary, step)

    def _fill(
        self,
        pipeline: Pipeline,
        item: Value,
        rows: tuple[Value, int],
        sources: Sequence[tuple[Value, Value]],
    ) -> None:
        """An item for each (slot, part of the key). One lands while the last is dequantised."""
        params, waiting = self.params, []
        for i, (slot, part) in enumerate(sources):
            address, policy = slot_address(params, params.latent, slot), streaming(params.streams)
            if not self.config.packed:
                self._copy(pipeline, item + i, rows, address, part, policy)
                continue
            start = pipeline.buffer(item + i) + rows[0] * ROW_BYTES
            groups = part * _GROUPS, (range(_GROUPS),)
            waiting.append(PackedFp8(start, rows[1], *groups, self.config.dtype, False))
            pipeline.acquire(item + i)
            waiting[-1].gather(address, policy)
            asm("cp.async.commit_group;")
        for i, records in enumerate(waiting):
            asm(f"cp.async.wait_group {len(waiting) - 1 - i};")
            records.dequantise()
            _publish_stores(pipeline, item + i)

    def _copy(
        self,
        pipeline: Pipeline,
        item: Value,
        rows: tuple[Value, int],
        address: Value,
        part: Value,
        policy: Value = None,
    ) -> None:
        target = pipeline.buffer(item) + rows[0] * ROW_BYTES
        pipeline.acquire(item)
        copied = Part(address, range(PART_BYTES), part * PART_BYTES, target, policy=policy)
        gather_parts((copied,), CHUNK_BYTES, rows[1])
        pipeline.publish_copies(item)


def _publish_stores(pipeline: Pipeline, item: Value) -> None:
    cute.arch.fence_proxy("async.shared", space="cta")
    pipeline.publish(item)
