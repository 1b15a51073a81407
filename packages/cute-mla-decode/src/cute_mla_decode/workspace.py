"""The workspace: for each slot a job of the combine kernel, a tile's LSE and its output."""

from typing import NamedTuple

from cute_core.combine import JOB_BYTES
from cute_core.tensors import TensorInfo
from cute_schedulers import Balanced

from .sizes import LATENT
from .spec import MlaSpec

_ALIGN = 256


class Workspace(NamedTuple):
    slots: int
    rows: int

    @classmethod
    def of(cls, spec: MlaSpec, line: Balanced) -> "Workspace":
        """After the schedule's slots, each worker may need one for `Tile.next_segment`."""
        return cls(line.slots + (line.workers if spec.segment_blocks else 0), spec.tile_rows)

    @property
    def tensors(self) -> tuple[TensorInfo, TensorInfo, TensorInfo]:
        """The partial outputs, their LSE and the jobs."""
        return (
            TensorInfo.contiguous((self.slots, self.rows, 1, LATENT), "float32"),
            TensorInfo.contiguous((self.slots, self.rows, 1), "float32"),
            TensorInfo.contiguous((self.slots, JOB_BYTES // 4), "int32"),
        )

    @property
    def offsets(self) -> tuple[int, int, int]:
        lse = self.slots * self.rows * LATENT * 4
        return 0, lse, lse + -(-self.slots * self.rows * 4 // _ALIGN) * _ALIGN

    @property
    def bytes(self) -> int:
        return self.offsets[2] + self.slots * JOB_BYTES
