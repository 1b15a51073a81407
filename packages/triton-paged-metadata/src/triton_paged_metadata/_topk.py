"""`topk_indices`: its kernel's limits, plan and launches."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from . import _tiles, _validate, reference
from . import arguments as _arguments
from ._checks import ALIGN_BYTES, expect, strides
from ._formats import MOST
from ._launch import Launch, Spec, gpu_of, output, planned, runs_kernel
from ._topk_kernel import all_positions, topk
from ._topk_list import COUNT_WORDS
from ._topk_search import OWN
from ._wrappers import waited_for

MOST_K = 8192
_WARPS, RESIDENT = 16, 2  # of a program; programs an SM, unless one stages its row
_TILE = 32 * _WARPS * OWN.value
ALL_POSITIONS = Spec(all_positions, (torch.int32,) * 2, (), _WARPS, starts_early=True)


class _Plan(NamedTuple):
    shape: tuple[int, int]
    scratch: int
    launches: list[Launch]
    reads_logits: bool = True


def _room(k: int) -> int:
    """How many columns the list holds."""
    return max(2 * next_power_of_2(k), _TILE)


def can_stage(k: int, capability: int) -> bool:
    """Whether the ring and both lists fit shared memory."""
    return _room(k) == _TILE and _tiles.has_large_shared_memory(capability)


def _check_k(k: int) -> None:
    expect(k <= MOST_K, "k", f"be at most {MOST_K}", k, NotImplementedError)


def topk_spec(k: int, dtype: torch.dtype = torch.float32, staged: bool = False) -> Spec:
    _check_k(k)
    pointers = (dtype, *(torch.int32,) * 5)
    registers = _tiles.registers(_WARPS, 1 if staged else RESIDENT)
    return Spec(topk, pointers, (_room(k), staged), _WARPS, registers=registers, starts_early=True)


@planned
def _plan(is_aligned: bool, *arguments: Any) -> _Plan:
    """`is_aligned` is about the logits' address. Bulk copies need that of every row."""
    shape = _arguments.check_topk(*arguments)
    logits, lengths, k, starts, table, page_size, out = arguments
    wanted = "be torch.float32 or torch.bfloat16"
    expect(logits.dtype != torch.float64, "logits", wanted, logits.dtype, TypeError)
    _check_k(k)  # at any width, lest a growing context meet the limit late
    (rows, columns), gpu = logits.shape, gpu_of(logits.device)
    if columns <= k and starts is None and table is None and lengths.shape[1:] in ((), (1,)):
        sizes = columns, k, lengths.stride(0), k if out is None else strides("out", out)[0]
        only = Launch(ALL_POSITIONS, logits.device, rows if k else 0, *sizes)
        return _Plan(shape, 0, [only], reads_logits=False)
    tile, is_crowded = _tiles.choose(_tiles.TOPK, gpu.capability), rows > gpu.sms
    row_bytes = [n * logits.itemsize for n in (columns, *strides("logits", logits))]
    is_aligned &= starts is None and not any(n % ALIGN_BYTES for n in row_bytes)
    staged = is_aligned and not is_crowded and columns > _TILE and can_stage(int(k), gpu.capability)
    launch = partial(Launch, topk_spec(int(k), logits.dtype, staged), logits.device)
    early = 0 if is_crowded or starts is not None or columns <= k else min(columns, _TILE)
    lengths, paging = lengths[:, None] if lengths.dim() == 1 else lengths, (1, 0, 0, 0)
    if table is not None and rows:
        width = min(table.shape[1], MOST)
        paging = rows // len(table), strides("page_table", table)[0], width, page_size
    scalars = (
        tile.crowded_ahead if is_crowded else tile.ahead, columns, k,
        *strides("logits", logits),
        lengths.shape[1], *lengths.stride(), *((0, 0) if starts is None else (1, starts.stride(0))),
        *paging, k if out is None else strides("out", out)[0],
    )  # fmt: skip
    parts, room = min(gpu.sms // max(rows, 1), _WARPS), _room(int(k))  # a warp joins each part
    longest_whole = max(tile.longest_whole, room)
    if not k or parts < tile.fewest_parts or columns <= longest_whole:
        return _Plan(shape, 0, [launch(rows if k else 0, False, 1, MOST, early, *scalars)])
    listing = launch(rows * parts, True, parts, longest_whole, 0, *scalars)
    choosing = launch(rows, False, parts, longest_whole, early, *scalars)
    return _Plan(
        shape, rows * parts * ((1 + staged) * room + COUNT_WORDS.value), [listing, choosing]
    )


def topk_indices(
    logits: Tensor,
    lengths: Tensor,
    k: int,
    *,
    starts: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    out: Tensor | None = None,
    validate: bool = False,
) -> Tensor:
    """The positions of each row's `k` largest logits, in ascending order of position.

    Ties go to the lowest position. NaN is larger than infinity, `-inf` is a value like any other,
    and the two zeros are equal.

    `MISSING_INDEX`, for which `sparse_mla` gives NaN, stands for a chosen position that has no slot
    or whose logit is NaN, and fills a row whose range leaves `logits`. Without `page_table`, the
    logits of a row that keeps all its positions are not read.

    Args:
        logits: float32 or bf16 `(rows, columns)`. Outside a row's range they may hold anything.
        lengths: int32 `(rows,)`, or `(batch, tokens)` with an entry for each row: how many
            positions the row has.
        k: At most 8192. A row with fewer positions gives them all, then -1.
        starts: int32 `(rows,)`: the column of each row's position 0. By default column 0.
        page_table: int32 `(batch, pages a request)`, where `rows / batch` consecutive rows share a
            request. Each position is then replaced by its slot.
        page_size: Goes with `page_table`.
        out: Written in place and returned.
        validate: Raise for a start, length or page that is out of range. This waits for the GPU.

    Returns:
        int32 `(rows, k)`.
    """
    arguments = logits, lengths, k, starts, page_table, page_size, out
    if validate:
        _arguments.check_topk(*arguments)
        _validate.check_windows(logits.shape[1], lengths, starts, page_table, page_size)
    if not runs_kernel("logits", logits):
        return reference.topk_indices(
            logits, lengths, k, starts=starts, page_table=page_table, page_size=page_size, out=out
        )
    plan = _plan(True, *arguments)
    if waited_for(logits).data_ptr() % ALIGN_BYTES:
        plan = _plan(False, *arguments)
    out = output(out, plan.shape, torch.int32, logits)
    if not plan.reads_logits:
        plan.launches[0](lengths, out)
        return out
    scratch = lengths.new_empty(plan.scratch) if plan.scratch else None
    # An absent tensor is never read.
    optional = [lengths if x is None else x for x in (starts, page_table, scratch)]
    for launch in plan.launches:
        launch(logits, lengths, *optional, out)
    return out
