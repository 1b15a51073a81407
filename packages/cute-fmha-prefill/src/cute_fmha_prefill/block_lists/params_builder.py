"""The list kernels' parameters for a call, and the parts of the workspace that they fill."""

import math
from typing import Any, NamedTuple

from cute_core import Sequences
from cute_core.attention.keys import Keys
from cute_core.device.rows import Rows
from cute_core.fast_math import Divisor, ceil_div
from cute_core.runtime.checks import check_under
from cute_core.runtime.spec import Pointer
from cute_core.runtime.tensors import TensorInfo
from cute_schedulers import Order, linear
from cute_schedulers.by_cost import JOBS
from cute_schedulers.disjoint import disjoint
from cute_schedulers.orders import MAX_TILES

from ..block_mask import LISTS, lists_of
from .params import STEP_WORDS, Given, KeyListParams, KeyLists, Lists, StepListParams

_KEY_LISTS, _KEY_COUNTS, _STEP_LISTS = map(Pointer, ("key_lists", "key_counts", "step_lists"))


def mask_heads(call: Any) -> int:
    """Without query heads no list is read, but each KV head's gradients still need their zeros."""
    return int(lists_of(call).shape[-3] if call.q.shape[-2] else call.k.shape[-2])


def heads_alike(call: Any) -> int:
    """How many consecutive query heads share both their keys and their lists."""
    heads = int(call.q.shape[-2])
    return max(math.gcd(heads // int(call.k.shape[-2]), heads // mask_heads(call)), 1)


def _given(call: Any, name: str) -> Given:
    def rows(name: str, rank: int) -> Rows:
        if (x := getattr(call, name)) is None:
            return Rows.of(Pointer(name), None)
        shape, strides, _ = x.with_rank(rank)
        return Rows(Pointer(name), 4 * strides[0] * (shape[0] != 1), 4 * strides[2], 4 * strides[1])

    x = getattr(call, name)
    stride, width = (0, 0) if x is None else (4 * x.strides[-1], x.shape[-1])
    return Given(rows(LISTS[name], 3), rows(name, 4), stride, width)


class Listing(NamedTuple):
    """Of a call's key blocks, for an attention kernel whose blocks have `tile_n` keys."""

    call: Any
    queries: Sequences
    keys: Keys
    tile_n: int

    @property
    def key_lists(self) -> KeyLists:
        call, given = self.call, lists_of(self.call)
        entries = sum(_given(call, name).width for name in LISTS)
        most = entries * ceil_div(call.block_keys, self.tile_n)
        width = min(ceil_div(self.keys.requests.tokens, self.tile_n), most)
        return KeyLists(
            lists=Lists(_KEY_LISTS, width),
            counts=_KEY_COUNTS,
            block_queries=Divisor.of(call.block_queries),
            rows=min(given.shape[-2], ceil_div(self.queries.tokens, call.block_queries)),
            by_token=len(given.shape) == 3,
            heads=mask_heads(call),
            group=Divisor.of(max(call.q.shape[-2] // mask_heads(call), 1)),
        )

    @property
    def key_tensors(self) -> dict[str, TensorInfo]:
        lists = self.key_lists
        slots = lists.rows * lists.heads * (1 if lists.by_token else self.queries.batch)
        check_under("block_mask", slots, MAX_TILES, "lists over all requests")
        return {
            _KEY_COUNTS.name: TensorInfo.contiguous((slots,), "int32"),
            _KEY_LISTS.name: TensorInfo.contiguous((slots, lists.lists.width), "int32"),
        }

    def query_order(self, is_ragged: bool) -> Order:
        """Unless `is_ragged`, it reaches every slot whatever the offsets hold, but no margin."""
        lists = self.key_lists
        if is_ragged:
            return disjoint(self.queries, lists.heads, self.call.block_queries)
        return linear(lists.rows, lists.heads, 1 if lists.by_token else self.queries.batch)

    def key_params(self, is_ragged: bool, writes_jobs: bool) -> KeyListParams:
        partial, full = (_given(self.call, name) for name in LISTS)
        return KeyListParams(
            order=self.query_order(is_ragged),
            queries=self.queries,
            keys=Keys(self.keys.requests, self.keys.starts, self.keys.mask, run=None),
            partial=partial,
            full=full,
            block_keys=Divisor.of(self.call.block_keys),
            tile_n=Divisor.of(self.tile_n),
            halves=2 * self.call.block_keys // self.tile_n,
            target=self.key_lists,
            for_any_request=self.key_lists.by_token and not is_ragged,
            jobs=JOBS,
            writes_jobs=writes_jobs,
        )

    def key_order(self, is_ragged: bool) -> Order:
        keys, heads = self.keys.requests, mask_heads(self.call)
        if is_ragged:
            return disjoint(keys, heads, self.tile_n)
        return linear(ceil_div(keys.tokens, self.tile_n), heads, keys.batch)

    def step_lists(self, tile_m: int) -> Lists:
        queries = min(self.key_lists.rows * self.call.block_queries, self.queries.tokens)
        return Lists(_STEP_LISTS, STEP_WORDS * ceil_div(queries, tile_m))

    def step_params(self, is_ragged: bool, tile_m: int) -> StepListParams:
        return StepListParams(
            order=self.key_order(is_ragged),
            queries=self.queries,
            keys=self.keys.requests,
            source=self.key_lists,
            tile_m=Divisor.of(tile_m),
            steps_per_row=self.call.block_queries // tile_m,
            target=self.step_lists(tile_m),
            jobs=JOBS,
        )


def step_tensors(params: StepListParams) -> dict[str, TensorInfo]:
    shape = params.order.size, params.target.width
    return {_STEP_LISTS.name: TensorInfo.contiguous(shape, "int32")}
