"""What the preprocess and postprocess kernels are given. A CTA takes `ROWS` rows of one head."""

from typing import Any

from cute_core import Address, Record
from cute_core.attention.numbers import Numbers
from cute_core.device.rows import Rows
from cute_core.device.tma import CHUNK
from cute_core.fast_math import Divisor
from cute_core.record import Long
from cute_core.runtime.tensors import TensorInfo

from .scratch import RUN, Scratch

THREADS = 256
LANES = CHUNK // RUN  # that share a row
ROWS = THREADS // LANES


class Section(Record):
    """The CTAs that cover one tensor."""

    ctas: int
    rows: int
    tokens: Divisor
    heads: Divisor
    channels: int

    @classmethod
    def of(cls, x: TensorInfo, wanted: bool = True) -> "Section":
        batch, tokens, heads, channels = x.shape
        ctas = -(-batch * tokens // ROWS) * heads * wanted
        divisors = Divisor.of(max(tokens, 1)), Divisor.of(max(heads, 1))
        return cls(ctas, batch * tokens, *divisors, channels)

    def locate(self, cta: Any, thread: Any) -> tuple[Any, Any, tuple[Any, Any, Any]]:
        """A thread's row, whether that exists, and its (batch, token, head)."""
        block, head = self.heads.divide(cta)
        row = block * ROWS + (thread >> LANES.bit_length() - 1)
        return row, (row < self.rows) & (cta < self.ctas), (*self.tokens.divide(row), head)


class PreprocessParams(Record):
    section: Section
    out: Rows
    grad_out: Rows
    lse: Rows  # absent for a variant's weights
    grad_lse: Rows  # may be absent
    lse_words: int  # 2 where each LSE is followed by its residual
    counters: Long  # how many
    scratch: Scratch


class Total(Record):
    """A gradient of keys or values that is the sum of `PostprocessParams.parts` adjacent heads."""

    section: Section
    partial: Rows
    total: Rows


class PostprocessParams(Record):
    sinks: int  # CTAs, one for each head
    sink: Numbers
    grad_sink: Address
    grad_lse: Rows  # may be absent
    queries: Section
    grad_q: Rows
    scale: float
    parts: int
    keys: Total
    values: Total
    scratch: Scratch

    @property
    def grid(self) -> int:
        return self.sinks + self.queries.ctas + self.keys.section.ctas + self.values.section.ctas
