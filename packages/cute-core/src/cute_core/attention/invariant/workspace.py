"""The workspace of a batch-invariant call: rows of partial results, in equal shares by request.

A row has its unscaled O, and apart from that its LSE, the LSE's residual and O's factor.
"""

from typing import NamedTuple

from ...device.rows import Rows
from ...fast_math import Divisor
from ...runtime.spec import Launch, Pointer, Source, Spec
from ...runtime.tensors import TensorInfo
from ..combine.params import PARTIAL_LSE, PARTIAL_OUT, Result
from ..numbers import Numbers
from ..variants.arguments import Arguments
from .params import CHUNK_CHANNELS, WARPS, FoldParams
from .segments import Splits

SPARE = Pointer("spare")
_FOLD_WORDS = 4  # see `Segment.store`
_CTAS_PER_SM = 4


class FoldWorkspace(NamedTuple):
    rows: int
    channels: int
    spare_bytes: int = 0  # for the attention kernel's own use

    @property
    def bytes(self) -> int:
        return 4 * self.rows * (self.channels + _FOLD_WORDS) + self.spare_bytes

    @property
    def partial(self) -> Result:
        """Both its batch axis and its token axis count rows."""
        out, lse = self._floats(self.channels), self._floats(_FOLD_WORDS)
        return Result(Rows.of(PARTIAL_OUT, out), Rows.of(PARTIAL_LSE, lse), lse_words=2)

    def _floats(self, width: int) -> TensorInfo:
        return TensorInfo.contiguous((self.rows, 1, 1, width), "float32")

    def fold_params(
        self,
        splits: Splits,
        *,
        merged: Result,
        sink: Numbers,
        pack: Divisor,
        channels: int,
        variant: Arguments | None,
        closes_apart: bool,
        sm_count: int,
    ) -> FoldParams:
        heads, chunks = max(splits.heads, 1), max(-(-channels // CHUNK_CHANNELS), 1)
        useful = -(-min(splits.queries.tokens, splits.most_tokens) * heads * chunks // WARPS)
        spread = min(useful, -(-_CTAS_PER_SM * sm_count // max(splits.queries.batch, 1)))
        has_hooks = variant is not None and variant.program.changes_merging
        return FoldParams(
            splits=splits,
            partial=self.partial,
            merged=merged,
            sink=sink,
            heads=Divisor.of(heads),
            pack=pack,
            channels=channels,
            chunks=Divisor.of(chunks),
            spread=Divisor.of(max(spread, 1)),
            warming_ctas=sm_count,
            variant=variant if has_hooks else None,
            closing_steps=int(closes_apart and has_hooks),
        )

    def launches(self, attend: Launch, fold: Spec, params: FoldParams) -> list[Launch]:
        """The attention kernel's launch with this workspace, and the fold kernel's after it."""
        tensors, sources, offset = dict(attend.tensors), dict(attend.sources), 0
        for (name,), info, size in (
            (PARTIAL_OUT, self._floats(self.channels), 4 * self.rows * self.channels),
            (PARTIAL_LSE, self._floats(_FOLD_WORDS), 4 * self.rows * _FOLD_WORDS),
            (SPARE, TensorInfo.contiguous((self.spare_bytes,), "uint8"), self.spare_bytes),
        ):
            tensors[name], sources[name] = info, Source("workspace", offset)
            offset += size
        grid = params.splits.queries.batch * params.spread.value if attend.grid else 0
        return [
            attend._replace(tensors=tensors, sources=sources),
            Launch(fold, grid, params, tensors, sources),
        ]
