"""The engines' mask for Gemma's images: it is causal, but an image's tokens also see each other."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from cute_core.attention.mask import UNBOUNDED
from cute_core.runtime.checks import expect

from .. import Variant, where
from ._flash import Offsets, Window, bounds


class Images(Variant):
    """A query sees one range of keys, so all loads stay outside the loop over them.

    Args:
        ranges: `(tokens, 2)`: the first and the last position of each query's image, or -1.
        starts: Each request's first row of `ranges`.
        left: How many keys a query sees before its own, unless they are of its image.
    """

    def __init__(self, ranges: Tensor, starts: Tensor, left: int | None = None) -> None:
        self.ranges, self.starts = ranges, starts
        self.left = UNBOUNDED if left is None else min(left, UNBOUNDED)

    def mask(self, at: Any) -> Any:
        row = self.starts[at.request] + (at.query - (at.seqlen_k - at.seqlen_q))
        first, last = self.ranges[row, 0], self.ranges[row, 1]
        earliest = (at.query - self.left).minimum(where(last < 0, at.query, first))
        return (at.key >= earliest) & (at.key <= at.query.maximum(last))


class ImageMaskMod(NamedTuple):
    """Stands for SGLang's function of that kind. Its window bounds images too."""

    window_left: int


def image_options(
    mask_mod: Any, aux_tensors: Sequence[Tensor] | None, window: Window | None
) -> dict[str, Any]:
    """Arguments of `attend`, for those of a function of SGLang's."""
    if mask_mod is None:
        return {"window": window}
    wanted = "be None or come from compat.sglang_fa4.make_image_mask_mod"
    is_ours = isinstance(mask_mod, ImageMaskMod)
    expect(is_ours, "mask_mod", wanted, type(mask_mod).__name__, NotImplementedError)
    shapes = [tuple(x.shape) for x in aux_tensors or ()]
    fits = len(shapes) == 2 and shapes[0][1:] == (2,) and len(shapes[1]) == 1
    expect(fits, "aux_tensors", "be the ranges, of (tokens, 2), and cu_seqlens_q", shapes)
    wanted = "have no negative bound beside mask_mod"
    expect(not isinstance(window, Offsets), "window_size", wanted, window, NotImplementedError)
    ranges, starts = aux_tensors or ()
    left, right = bounds(window)
    lefts = [x for x in (left, mask_mod.window_left) if x is not None and x >= 0]
    return {"window": (min(lefts, default=None), right), "mask": Images(ranges, starts)}
