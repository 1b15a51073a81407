"""The indexer's top-k, in the backends `dsa` and `dsv4`. SGLang's kernels return slots.

`topk_indices` finds slots in a page table itself. A small kernel follows it where SGLang wants rows
of gathered keys, or leaves logits unwritten that `topk_indices` would then read.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_memory, get_parallel
from torch import Tensor

from triton_paged_metadata import MISSING_INDEX

from ..._ops.indexer import topk_indices
from .._warm_up import INDEXER_PAGE_SIZE, WarmUp
from .hooks import hook

_SPARSE = "sglang.srt.layers.attention.dsa.dsa_topk_backend"
_V4 = "sglang.kernels.ops.attention.dsv4.topk.topk_transform_paged_v2"
_TILE = tl.constexpr(1024)
_MISSING = tl.constexpr(MISSING_INDEX)


def why_not(runner: Any) -> str | None:
    from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend

    if not DSATopKBackend.resolve(runner).should_use_topk_v2():
        return "--dsa-topk-backend or SGLANG_OPT_USE_TOPK_V2 asks for another"
    if get_parallel().attn_dcp_size > 1:
        return "decode context parallelism merges the ranks' candidates"
    if get_memory().enable_hisparse:  # it would follow a `MISSING_INDEX` out of bounds
        return "HiSparse reads the lists"
    return None


def why_not_sparse(runner: Any) -> str | None:
    if not envs.SGLANG_DSA_FUSE_TOPK.get():
        return "SGLANG_DSA_FUSE_TOPK is off"
    if getattr(runner.model_config.hf_text_config, "index_kpool", 1) > 1:  # GLM-5.3
        return "it chooses pools of keys"
    return why_not(runner)


def take_over_sparse(calls: WarmUp, *, k: int, dtypes: list[torch.dtype]) -> None:
    """`dtypes` are the logits'."""
    hook(f"{_SPARSE}._topk_transform_v2_paged", _decode)
    hook(f"{_SPARSE}._topk_transform_v2_packed", _paged_prefill)
    hook(f"{_SPARSE}._topk_transform_v2_ragged", _gathered_prefill)
    for dtype in dtypes:
        calls.topk(k=k, dtype=dtype)
    _warm_up(calls, page_size=None)


def take_over_deepseek_v4(calls: WarmUp, *, k: int) -> None:
    hook(_V4, _deepseek_v4)
    calls.topk(k=k, dtype=torch.float32)
    _warm_up(calls, page_size=INDEXER_PAGE_SIZE)


def _warm_up(calls: WarmUp, page_size: int | None) -> None:
    positions, table = (calls.zeros(1, 1, dtype=torch.int32) for _ in range(2))
    locate(positions, table, page_size, out=positions)


def _decode(logits: Tensor, lengths: Tensor, topk: int, attn_metadata: Any) -> Tensor:
    """The page table has a row for each token."""
    table, page_size = attn_metadata.real_page_table, attn_metadata.page_size
    return topk_indices(logits, lengths, topk, page_table=table, page_size=page_size)


def _paged_prefill(
    logits: Tensor,
    lengths: Tensor,
    topk: int,
    attn_metadata: Any,
    row_starts: Tensor,
    row_to_batch: Tensor,
) -> Tensor:
    return topk_indices(
        logits,
        lengths,
        topk,
        starts=row_starts.int(),
        page_table=attn_metadata.real_page_table.index_select(0, row_to_batch),
        page_size=attn_metadata.page_size,
    )


def _gathered_prefill(
    logits: Tensor, lengths: Tensor, topk: int, offsets: Tensor, row_starts: Tensor | None
) -> Tensor:
    positions = topk_indices(logits, lengths, topk, starts=row_starts)
    return locate(positions, offsets[:, None], None, out=positions)


def _deepseek_v4(
    logits: Tensor,
    lengths: Tensor,
    page_table: Tensor,
    slots: Tensor,
    page_size: int,
    plan: Tensor,
    positions: Tensor | None = None,
) -> None:
    """A prefill does not score a token that keeps all its keys, and wants the positions too."""
    positions = slots if positions is None else positions
    topk_indices(logits, lengths, slots.shape[1], out=positions)
    locate(positions, page_table, page_size, out=slots)


@triton.jit(
    do_not_specialize=[
        "positions", "table", "out", "positions_stride", "table_stride", "out_stride", "k", "pages"
    ]
)  # fmt: skip
def _locate(  # type: ignore[no-untyped-def]
    positions, table, out, positions_stride, table_stride, out_stride, k, pages,
    page_size: tl.constexpr,
):  # fmt: skip
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    position = tl.load(positions + row * positions_stride + column, column < k, other=-1)
    table += row * table_stride
    if page_size is None:
        slot = tl.load(table) + position
    else:
        page = position // page_size
        first = tl.load(table + page, (position >= 0) & (page < pages), other=-1) * page_size
        slot = tl.where(first < 0, _MISSING, first + position % page_size)
    tl.store(out + row * out_stride + column, tl.where(position < 0, position, slot), column < k)


def locate(positions: Tensor, table: Tensor, page_size: int | None, *, out: Tensor) -> Tensor:
    """Turns positions into slots. Negative ones stay, and `out` may be `positions`.

    `table` has each row's pages; or without `page_size`, the slot of its position 0.
    """
    rows, k = positions.shape
    _locate[rows, -(-k // _TILE.value)](
        positions, table, out, positions.stride(0), table.stride(0), out.stride(0),
        k, table.shape[1], page_size,
        launch_pdl=True,
    )  # fmt: skip
    return out
