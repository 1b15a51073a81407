"""The smallest kernel, for testing the cache. Importing this does not import the DSL."""

import os
from dataclasses import dataclass

from cute_core import Address, Record
from cute_core.runtime.spec import Block, Pointer, Spec


class FillParams(Record):
    out: Address


@dataclass(frozen=True)
class Fill(Spec):
    value: int = 7
    block = Block(32)

    def example(self):
        return FillParams(Pointer(0))

    def trace(self, params):
        from cute_core.ptx import asm

        if log := os.environ.get("FILL_TRACE_LOG"):
            with open(log, "a") as file:
                print(self.value, file=file)
        asm("st.global.b32 [$0], $1;", params.out, self.value)
