"""The fold kernel, as the cache knows it."""

from typing import Any

from ...device.rows import Rows
from ...fast_math import WARP_SIZE, Divisor
from ...record import Record
from ...runtime.spec import Block, Pointer
from ..combine.params import LSE, OUT, Result
from ..combine.spec import Combine
from ..mask import Mask
from ..numbers import Numbers
from ..sequences import Sequences
from ..variants.arguments import Arguments, example
from .params import CHANNELS, WARPS
from .segments import AnchoredKeys, Segments, Splits
from .workspace import FoldWorkspace


class FoldPartials(Combine):
    """It takes the combine kernel's place after a batch-invariant kernel."""

    @property
    def block(self) -> Block:
        return Block(WARPS * WARP_SIZE, chained=True)

    def example(self) -> Record:
        one = Divisor.of(1)
        queries = Sequences(1, 1, Pointer("cu_seqlens_q"), Pointer("seqused_q"))
        requests = Sequences(1, 1, Pointer("cu_seqlens_k"), Pointer("seqused_k"))
        keys = AnchoredKeys(requests, Pointer("seqstart_k"), Mask(), run=one, block_keys=one)
        return FoldWorkspace(rows=1, channels=CHANNELS).fold_params(
            Splits(Segments(one, 1, 0), queries, keys, heads=1, most_tokens=1, request_rows=1),
            merged=Result(Rows.of(OUT, None), Rows.of(LSE, None)),
            sink=Numbers.of(Pointer("sink"), None),
            pack=one,
            channels=CHANNELS,
            variant=Arguments.of(example(self.variant), unfused=True),
            closes_apart=False,
            sm_count=1,
        )

    def trace(self, params: Any) -> None:
        from .kernel import run

        run(self.dtype, params)
