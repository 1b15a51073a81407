"""The warp that writes finished outputs by TMA, clipped at the request's last token."""

import cutlass
from cutlass import Int32, cute, range_constexpr

from cute_core import transfers
from cute_core.fast_math import select
from cute_core.ptx import Value
from cute_core.tma import CHUNK

from ..params import Tile
from .worker import TensorWorker


class Epilogue(TensorWorker):
    def final_slabs(self, tile: Tile) -> Value:
        """The correction warps write a partial result themselves."""
        return self.spec.slabs if tile.slot is None else select(tile.slot >= 0, 0, self.spec.slabs)

    @cute.jit
    def run(self) -> None:
        number, chunk = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            for slab in cutlass.range(self.final_slabs(tile), unroll=1):
                part = self.slab_of(tile, slab)
                corner = self.params.out.corner(part.batch, part.token, part.room, part.head)
                for channel in range_constexpr(0, self.spec.v_dim, CHUNK):
                    transfers.store(self.params.out, corner, channel, self.staging, chunk)
                    chunk += 1
            number += 1
            tile = self.receive(number)
