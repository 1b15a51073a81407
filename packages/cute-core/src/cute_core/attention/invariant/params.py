"""What the fold kernel is given."""

from ...fast_math import WARP_SIZE, Divisor
from ...record import Record
from ..combine.params import Result
from ..numbers import Numbers
from ..variants.arguments import Arguments
from .segments import Splits

WARPS = 4
CHANNELS = 4  # that a lane folds
CHUNK_CHANNELS = CHANNELS * WARP_SIZE  # that a warp folds


class FoldParams(Record):
    splits: Splits
    # Its token axis counts rows. A partial result has, for each pack of heads, tokens x heads.
    partial: Result
    merged: Result
    sink: Numbers
    heads: Divisor
    pack: Divisor
    channels: int
    chunks: Divisor  # in a row; the last can be short
    spread: Divisor  # CTAs for each request
    warming_ctas: int  # so many CTAs warm up the instruction cache; later ones would only be late
    variant: Arguments | None
    # Under a window, a row's last segments can be empty, and how many depends on its tile. So a
    # kernel with windows applies the variant's hooks in one more step, which is always empty.
    closing_steps: int
    # The kernel before may have folded a split request after all; see `fold.mark_folded`.
    reads_marks: bool = False
