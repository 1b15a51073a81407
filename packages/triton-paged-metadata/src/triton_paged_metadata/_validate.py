"""Names the first value on the device that is out of range. This waits for the GPU."""

import torch
from torch import Tensor


def _check_range(
    name: str,
    x: Tensor,
    least: Tensor | int | None,
    most: Tensor | int,
    where: Tensor | bool = True,
) -> None:
    low, high = (
        torch.zeros_like(x).long() + bound for bound in (0 if least is None else least, most)
    )
    bad = ((x > high) | (x < low) if least is not None else x > high) & where
    if bad.any():
        at = tuple(bad.nonzero()[0].tolist())
        wanted = "at most" if least is None else f"from {int(low[at])} to"
        raise ValueError(f"{name}{list(at)} must be {wanted} {int(high[at])}, got {int(x[at])}")


def _check_followed(table: Tensor, lengths: Tensor, page: int, last_page: int) -> None:
    """`lengths` has the same number of entries for each row of the table."""
    if lengths.numel():
        firsts = torch.arange(table.shape[1], device=table.device) * page
        longest = lengths.reshape(len(table), -1).amax(1, keepdim=True)
        _check_range("page_table", table, 0, last_page, firsts < longest)


def check_pages(cache: Tensor, lengths: Tensor, table: Tensor, columns: int) -> None:
    pages, page = cache.shape[:2]
    _check_range("context_lens", lengths, None, min(columns, table.shape[1] * page))
    _check_followed(table, lengths, page, pages - 1)


def check_spans(starts: Tensor, ends: Tensor, keys: int, columns: int) -> None:
    _check_range("starts", starts, 0, keys)
    _check_range("ends", ends, None, (starts.long() + columns).clamp(max=keys))


def check_windows(
    columns: int, lengths: Tensor, starts: Tensor | None, table: Tensor | None, page: int | None
) -> None:
    if starts is not None:
        _check_range("starts", starts, 0, columns)
    room = columns if starts is None else columns - starts.reshape(lengths.shape)
    _check_range("lengths", lengths, None, room)
    if table is not None and page is not None:
        _check_range("lengths", lengths, None, table.shape[1] * page)
        _check_followed(table, lengths, page, (1 << 31) // page - 1)


def check_slots(slots: Tensor, count: int) -> None:
    _check_range("slots", slots, -1, count - 1)
    ordered, order = slots.sort(stable=True)
    again = order[1:][(ordered[1:] == ordered[:-1]) & (ordered[1:] >= 0)]
    if len(again):
        at = int(again.min())
        raise ValueError(f"slots[{at}] must differ from the earlier ones, got {int(slots[at])}")


def check_offsets(indptr: Tensor, count: int, width: int) -> None:
    before = torch.cat([indptr.new_zeros(1), indptr[:-1]]).long()
    most = (before + width).clamp(max=count)
    most[0] = count
    _check_range("indptr", indptr, before, most)
