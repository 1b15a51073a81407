"""Says transformers' masks in `attention`'s terms, once for each forward pass."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

_ALL_OF = masking_utils.and_masks().__code__
#: The mask functions, or their makers, whose intersections a band can say.
_FAMILIAR = (
    "causal_mask_function",
    "bidirectional_mask_function",
    "sliding_window_overlay",
    "sliding_window_bidirectional_overlay",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
)
_HOLES = "in a graph, attention_mask must have padding only at the start and the end of a row"
_PACKED = "in a graph, these packed sequences need cu_seq_lens_q and cu_seq_lens_k"


@dataclass
class Band:
    """What a model hands to its layers in place of a mask.

    It is no tensor, so a model that would compute with it fails, and is never silently wrong.
    """

    options: dict[str, Any]  # for `attention`
    keys: int | None = None  # how many the options were made for, if that matters
    offsets: Tensor | None = None  # of packed sequences, in the flattened batch
    may_be_packed: bool = False  # only the layers are shown the positions that would tell

    ndim: ClassVar[int] = 4  # which transformers takes to mean that a mask is finished

    @property
    def is_padded(self) -> bool:
        return "seqstart_k" in self.options or "seqused_k" in self.options

    def to(self, device: Any, non_blocking: bool = False) -> "Band":
        """For models that are spread over several GPUs."""

        def moved(x: Any) -> Any:
            return x.to(device, non_blocking=non_blocking) if isinstance(x, Tensor) else x

        options = {name: moved(x) for name, x in self.options.items()}
        return replace(self, options=options, offsets=moved(self.offsets))

    def find_packing(self, positions: Tensor | None, batch: int) -> None:
        """transformers does not look for it in some models, nor once it has made a cache."""
        self.may_be_packed = False
        if positions is not None and positions.dim() == 2 and positions.shape[1] == self.keys:
            restarts = (positions[:, 1:] == 0).expand(batch, -1)
            if is_tracing(restarts):  # or every prefill in a graph would have to be ragged
                torch._assert_async(~restarts.any(), _PACKED)
            else:
                self.offsets = _offsets(restarts)


def _offsets(restarts: Tensor) -> Tensor | None:
    """For flags that say which tokens, after each row's first, begin a sequence."""
    traced = is_tracing(restarts)
    if not traced and not restarts.any():
        return None
    begins = torch.nn.functional.pad(restarts, (1, 0), value=True).flatten()
    begins = torch.nn.functional.pad(begins, (0, 1), value=True)
    places = torch.arange(len(begins), dtype=torch.int32, device=begins.device)
    if traced:  # their number is not known, so empty ones follow
        return places.masked_fill(~begins, len(begins) - 1).sort().values
    return places[begins]


def _packing(given: dict[str, Any]) -> Tensor | None:
    """A sequence begins where a token does not see the one before it."""
    batch, device = given["batch_size"], given.get("device")
    rows, tokens = (torch.arange(n, device=device) for n in (batch, given["kv_length"]))
    linked = given["mask_function"](rows[:, None], 0, tokens[None, 1:], tokens[None, :-1])
    return _offsets(~linked.expand(batch, -1))


def _padding(valid: Tensor, keys: int, causal: bool) -> dict[str, Tensor] | None:
    """The options that hide each row's padding, or None if a row has holes."""
    traced = is_tracing(valid)
    if not traced and (causal or valid.shape[1] == keys) and valid.all():
        return {}
    starts = (valid.cumsum(1) == 0).sum(1, dtype=torch.int32)
    ends = starts + valid.sum(1, dtype=torch.int32)
    holes = (valid & (torch.arange(valid.shape[1], device=valid.device) >= ends[:, None])).any()
    if traced:
        torch._assert_async(~holes, _HOLES)
    has_holes, has_starts = (False, True) if traced else torch.stack([holes, starts.any()]).tolist()
    if has_holes:
        return None
    # Under a causal mask, only padding sees the padding at a row's end.
    return ({"seqstart_k": starts} if has_starts else {}) | ({} if causal else {"seqused_k": ends})


def _causal(given: dict[str, Any], valid: Tensor | None, is_plain: bool) -> Band | None:
    batch, queries, keys = given["batch_size"], given["q_length"], given["kv_length"]
    size, device = given.get("local_size"), given.get("device")
    padding = {} if valid is None else _padding(valid, keys, True)
    used = given.get("q_offset", 0) + (queries - given.get("kv_offset", 0))
    if padding is None or (not isinstance(used, Tensor) and used > keys):
        return None
    band = Band({"causal": True, "window": None if size is None else (size - 1, 0)} | padding, keys)
    if isinstance(used, Tensor):  # a static cache counts on the device
        band.options["seqused_k"] = used.int().repeat(batch)
    elif used < keys:
        band.options["seqused_k"] = torch.full((batch,), used, dtype=torch.int32, device=device)
    elif valid is None and queries == keys > 1:
        band.may_be_packed, band.offsets = is_plain, None if is_plain else _packing(given)
    return band


def _bidirectional(given: dict[str, Any], valid: Tensor | None, is_plain: bool) -> Band | None:
    size, keys = given.get("local_size"), given["kv_length"]
    padding = {} if valid is None else _padding(valid, keys, False)
    if padding is None or (size is not None and given["q_length"] != keys):
        return None
    if size is not None and padding:  # the last query lines up with the last key
        padding["seqused_q"] = padding["seqused_k"]
    options = {"window": None if size is None else (size, size)} | padding
    band = Band(options, keys if padding or size is not None else None)
    if not is_plain and valid is None and given["q_length"] == keys > 1:
        band.offsets = _packing(given)
    return band


def _is_familiar(function: Any) -> bool:
    """So that a pattern which a later transformers adds is slow, and not ignored."""
    if getattr(function, "__code__", None) is not _ALL_OF:
        return getattr(function, "__qualname__", "").partition(".")[0] in _FAMILIAR
    return all(map(_is_familiar, function.__closure__[0].cell_contents))


def _band(given: dict[str, Any]) -> Band | None:
    """`torch.compile` cannot look into the mask function, so this goes by what comes with it.

    A model's own additions come with `use_vmap`, and its images as a union of masks. What is left
    is an intersection with a window or a chunk, with packed sequences, or with both.
    """
    function, config = given["mask_function"], given.get("config")
    chunk = getattr(config, "attention_chunk_size", None)
    if given.get("use_vmap") or (chunk is not None and chunk == given.get("local_size")):
        return None
    if getattr(config, "index_topk", None):  # its indexer reads the mask
        return None
    valid, first = given.get("attention_mask"), given.get("kv_offset", 0)
    if valid is not None:
        valid = valid[:, first : first + given["kv_length"]]
    if function is masking_utils.causal_mask_function:
        return _causal(given, valid, True)
    if function is masking_utils.bidirectional_mask_function:
        return _bidirectional(given, valid, True)
    if getattr(function, "__code__", None) is not _ALL_OF:
        return None
    if not (torch.compiler.is_compiling() or _is_familiar(function)):
        return None
    if "allow_is_bidirectional_skip" in given:
        return _bidirectional(given, valid, given["allow_is_bidirectional_skip"])
    return _causal(given, valid, given.get("allow_is_causal_skip", False))


def make_mask(**given: Any) -> Band | Tensor:
    """A band if one can say the mask, else a 4-D tensor of bools."""
    if isinstance(ready := given.get("attention_mask"), Band):  # `generate` made it
        return ready
    given.setdefault("mask_function", masking_utils.causal_mask_function)
    if (band := _band(given)) is not None:
        return band
    given |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return masking_utils.sdpa_mask(**given)
