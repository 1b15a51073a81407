"""Tensors that a kernel's threads address themselves."""

from typing import Any

from ..record import Address, Long, Record
from ..runtime.spec import Pointer
from ..runtime.tensors import TensorInfo


class Rows(Record):
    """A row, or a single number, for each (batch, token, head). Strides are in bytes."""

    start: Address
    batch_stride: Long
    token_stride: Long
    head_stride: Long

    @classmethod
    def of(cls, start: Pointer, tensor: TensorInfo | None) -> "Rows":
        if tensor is None:
            return cls(start, 0, 0, 0)
        return cls(start, *(stride * tensor.element_bytes for stride in tensor.strides[:3]))

    def address(self, batch: Any, token: Any, head: Any) -> Any:
        return (
            self.start
            + self.batch_stride * batch
            + self.token_stride * token
            + self.head_stride * head
        )
