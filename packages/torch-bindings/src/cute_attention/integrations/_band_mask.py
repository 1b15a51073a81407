"""The tensor that carries a `Band` from a model's mask function to its layers."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import torch_internals
from ._bands import Band, moved

#: What models, and `torch.compile` for its guards, ask of a tensor that needs no values.
_QUESTIONS = (
    *("shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "device", "layout"),
    *("stride", "storage_offset", "untyped_storage"),
    *torch_internals.VIEW_QUESTIONS,
    *("requires_grad", "grad", "grad_fn"),
    *(name for name in dir(Tensor) if name.startswith("is_") and name != "is_nonzero"),
)
_METADATA = (
    *(x if callable(x) else x.__get__ for x in (getattr(Tensor, name) for name in _QUESTIONS)),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    torch.is_floating_point,
)


class BandMask(Tensor):
    """Eager attention's additive mask, whose values are made only if something computes with them.

    Most models just hand their mask to `attention`, which reads `band`. Those that add it to their
    own scores, slice it or extend it get what `eager` would give them, as a plain tensor.
    """

    band: Band
    sizes: tuple[int, ...]  # as `shape`, without the host time of `__torch_function__`
    whole: Tensor | None  # the values, once they are made

    @staticmethod
    def of(band: Band, shape: Any, dtype: torch.dtype, device: Any) -> "BandMask":
        # NaN, so that code which reads the storage behind PyTorch's back is not silently wrong.
        storage = torch.full((), torch.nan, dtype=dtype, device=device)
        mask = storage.expand(shape).as_subclass(BandMask)
        mask.band = band
        mask.sizes = tuple(shape)
        mask.whole = None
        return mask

    def is_edited(self) -> bool:
        """Whether the values may have been changed in place, so that `band` no longer says them."""
        return self.whole is not None and (
            torch.compiler.is_compiling() or torch_internals.may_have_changed(self.whole)
        )

    def dense(self) -> Tensor:
        if self.whole is None and torch.compiler.is_compiling():
            self.whole = self._make_values()
        elif self.whole is None:
            with torch.inference_mode(False):  # or it would not count its edits
                self.whole = self._make_values()
        return self.whole

    def _make_values(self) -> Tensor:
        batch, _, queries, keys = self.shape
        zero = torch.zeros((), dtype=self.dtype, device=self.device)
        visible = self.band.visible(batch, queries, keys, self.device)
        return torch.where(visible, zero, torch.finfo(self.dtype).min)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch_internals.without_torch_function():
                return func(*args, **kwargs)
        mask = args[0] if args else None
        if isinstance(mask, BandMask) and not mask.is_edited():
            # `generate`, checkpointing, FSDP and device maps do these on the way to a layer.
            if func in (Tensor.contiguous, Tensor.detach):
                return mask
            if func is Tensor.to:
                like = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args[1:], **kwargs)
                if (like.dtype, like.device) == (mask.dtype, mask.device):
                    return mask
                if like.is_floating_point():
                    band = moved(mask.band, like.device)
                    return BandMask.of(band, mask.shape, like.dtype, like.device)
        return func(*_with_values(args), **_with_values(kwargs))


def _with_values(value: Any) -> Any:
    if isinstance(value, BandMask):
        return value.dense()
    if type(value) in (tuple, list):
        return type(value)([_with_values(item) for item in value])
    if type(value) is dict:
        return {name: _with_values(item) for name, item in value.items()}
    return value
