"""Which calls the decode kernel takes, and how it cuts them. Any choice gives the right result."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from cute_core.attention.mask import Mask
from cute_core.device.tma import CHUNK
from cute_core.fast_math import ceil_div
from cute_core.runtime.architectures import by_family, row_for
from cute_core.runtime.gpus import Device
from cute_core.runtime.specialize import opaque
from cute_core.runtime.tensors import element_bytes

from ..block_lists.params_builder import heads_alike
from ..operation import Attention
from .config import DecodeConfig

#: A thread holds `tile_m * v_dim / 32` floats of the output.
_MOST_OUTPUTS = 32 * 128
_TILE_ROWS = 8, 16, 24, 32
#: Larger tiles take microseconds longer to start and to merge, and smaller ones more for each key.
_USUAL_ROWS = 16


class Heuristics(NamedTuple):
    #: Bytes of K and V that a warp keeps in flight.
    ring_bytes: int
    #: Q stays in registers if it fits so many, with O and the softmax. With more, the loop spills.
    state_registers: int
    #: What starting and ending a tile costs a warp, in key blocks.
    tile_overhead: int
    #: A KV split has at least so many key blocks for each warp of its team.
    shortest_split: int
    #: Workers that divide the batch evenly are preferred, if they leave at most this share idle.
    idle_share: float
    #: A step with up to so many key blocks a warp may give each team a single KV split,
    aligned_share: int
    #: if none is more than this longer than twice the mean.
    aligned_slack: int
    #: The share of the nominal bandwidth, in GB/s, that one SM can use.
    sm_gbps: int
    #: With fewer bytes of a key for each row, an SM is bound by its arithmetic instead.
    least_row_bytes: int
    #: A small call takes row tiles if they read so many bytes from L2 in all; half, at 8 rows each.
    reread_bytes: int
    #: One whose rows exceed every tile must also have up to so many, and over `few_keys` keys.
    most_rows: int
    few_keys: int
    #: With up to so many tiles an SM, a call of any size takes two row tiles for one over 16 rows.
    few_tiles: float
    #: With more than so many, the prefill kernel is quicker for over 16 rows.
    many_tiles: float
    #: The part of the bandwidth that it aims for beside a prefill kernel, which needs some too.
    mixed_percent: int
    #: In a mixed batch, requests of up to so many query rows a KV head count as decode steps.
    mixed_rows: int
    #: A varlen batch with up to so many tokens a request, on average, is mostly decode steps.
    step_tokens: int
    #: Shapes like a step's may hide a prefill chunk. One this long is worth a second launch,
    hidden_chunk: int
    #: in a call that may read so many bytes.
    long_step_bytes: int


_H100 = Heuristics(
    ring_bytes=16 << 10,
    state_registers=156,
    tile_overhead=3,
    shortest_split=2,
    idle_share=1 / 8,
    aligned_share=16,
    aligned_slack=8,
    sm_gbps=51,
    least_row_bytes=16,
    reread_bytes=80 * 10**6,
    most_rows=512,
    few_keys=512,
    few_tiles=1 / 4,
    many_tiles=2,
    mixed_percent=80,
    mixed_rows=64,
    step_tokens=8,
    hidden_chunk=128,
    long_step_bytes=256 << 20,
)
#: Blackwell has not been measured, so it starts from the H100's numbers.
HEURISTICS = by_family(sm90=_H100, sm100=_H100._replace(state_registers=152))


@cache
def configs(
    arch: str, dtype: str, kv_dtype: str, head_dim: int, value_dim: int, variant: str
) -> tuple[DecodeConfig, ...]:
    """One for each number of rows that fits, smallest first."""
    tuned = row_for(arch, HEURISTICS, "attention")
    qk_dim, v_dim = (-(-dim // CHUNK) * CHUNK for dim in (head_dim, value_dim))
    if max(qk_dim, v_dim) > 256:
        qk_dim = v_dim = 512
    key_bytes = sum(max(dim * element_bytes(kv_dtype), 2 * CHUNK) for dim in (qk_dim, v_dim))

    def config(rows: int) -> DecodeConfig:
        # Light keys come in larger blocks, which share the loop's overhead and its reads of Q.
        is_light = key_bytes <= 256 or (element_bytes(kv_dtype) == 1 and rows == 16 and v_dim > 192)
        keys = 32 if is_light and (rows <= 16 or v_dim <= 64) else 16  # scores take registers too
        return DecodeConfig(
            dtype=dtype,
            kv_dtype=kv_dtype,
            qk_dim=qk_dim,
            v_dim=v_dim,
            tile_m=rows,
            tile_n=keys,
            stages=max(tuned.ring_bytes // (keys * key_bytes), 1),
            warps=8 if key_bytes <= 1024 else 4,
            state_registers=tuned.state_registers,
            variant=variant,
        )

    return tuple(config(rows) for rows in _TILE_ROWS if rows * max(qk_dim, v_dim) <= _MOST_OUTPUTS)


def rows_of_a_step(call: Attention) -> int | None:
    """A request's query rows for each KV head, if the shapes suggest that all have as many.

    Varlen lengths are on the device. But decode steps have at most a token for each request, and
    speculative steps the same number each. A longer request than expected takes several tiles.
    """
    tokens, group = call.q.shape[-3], call.q.shape[-2] // call.k.shape[-2]
    if call.cu_seqlens_q is None:
        return tokens * group
    if tokens <= call.batch:
        return group
    return tokens // call.batch * group if call.batch and tokens % call.batch == 0 else None


def rows_with_one_list(call: Attention) -> int | None:
    """`rows_of_a_step` under a block mask, whose small query blocks are like steps too."""
    group = call.q.shape[-2] // call.k.shape[-2]
    if heads_alike(call) < group:
        return None
    rows = call.block_queries * group
    return min(rows_of_a_step(call) or rows, rows)


def _token_bytes(call: Attention) -> int:
    return call.k.shape[-2] * (call.k.shape[-1] + call.v.shape[-1]) * call.k.element_bytes


def tile_rows(sizes: Sequence[int], call: Attention, device: Device, rows: int) -> int | None:
    """Which of the `sizes` to take, in as many row tiles as `rows` need. None leaves it to prefill.

    Small row tiles mean fewer KV splits and a short merge, but each reads all the keys from L2.
    That keeps up with DRAM for two of them.
    """
    tuned, sms = HEURISTICS[device.arch], device.sm_count
    tiles = call.batch * call.k.shape[-2]
    mask = Mask.of(call.causal, call.window)
    keys = min(call.most_keys, mask.left + mask.right + call.q.shape[-3])
    size = min(call.most_keys_in_all, call.batch * keys) * _token_bytes(call)
    whole = next((n for n in sizes if rows <= n), None)
    if whole or (rows <= tuned.most_rows and keys > tuned.few_keys):
        most_teams = sms if whole else sms // 2
        for n in sizes:
            count = ceil_div(rows, n)
            most_bytes = tuned.reread_bytes * min(n, _USUAL_ROWS) // _USUAL_ROWS
            if n != whole and count * size <= most_bytes and count * tiles <= most_teams:
                return n
            if n == whole:
                break
    if rows <= _USUAL_ROWS:
        return whole
    has_few_tiles = tiles <= (tuned.few_tiles * sms if whole else sms)
    if rows <= 2 * _USUAL_ROWS and _USUAL_ROWS in sizes and has_few_tiles:
        return _USUAL_ROWS
    return whole if tiles <= tuned.many_tiles * sms else None


def may_hide_a_chunk(call: Attention, arch: str) -> bool:
    """A mixed batch's requests divide its tokens by chance, or if both are at a server's limits."""
    tuned, spare_tokens = HEURISTICS[arch], call.q.shape[0] - call.batch
    if call.cu_seqlens_q is None or spare_tokens < tuned.hidden_chunk:
        return False
    return call.most_keys_in_all * _token_bytes(call) >= tuned.long_step_bytes


def is_mostly_steps(call: Attention, arch: str) -> bool:
    """Whether a varlen batch with several tokens a request suggests speculative steps."""
    tuned, rows = HEURISTICS[arch], rows_of_a_step(call)
    is_even = rows is not None and rows <= tuned.mixed_rows
    return is_even or call.q.shape[0] <= tuned.step_tokens * call.batch


def sms_for(config: DecodeConfig, device: Device, tiles: int, leaves_room: bool) -> int:
    """How many SMs to use. Beyond those that saturate memory, more only make more KV splits.

    With `leaves_room`, a prefill kernel can use the others.
    """
    tuned = HEURISTICS[device.arch]
    key_bytes = (config.qk_dim + config.v_dim) * element_bytes(config.kv_dtype)
    saturating = -(-device.memory_gbps // tuned.sm_gbps)
    enough = min(saturating, device.sm_count)
    bytes_per_row = key_bytes // config.tile_m
    if bytes_per_row < tuned.least_row_bytes:
        return device.sm_count
    if leaves_room:
        has_time_to_spare = bytes_per_row >= 2 * tuned.least_row_bytes
        return (
            min(-(-saturating * tuned.mixed_percent // 100), enough)
            if has_time_to_spare
            else enough
        )
    return enough if tiles <= enough else device.sm_count


@opaque
def teams(
    batch: int, columns: int, sms: int, all_sms: int, warps: int, fewest: int, idle: float
) -> tuple[int, int, int]:
    """The log2 of a team's warps, at least `fewest`; how many teams each column gets on `all_sms`;
    and how many of them, on `sms`, divide the batch evenly. That is 0 if too many would be idle.

    A column is a row tile of a KV head. Teams are as large as leaves one for each request and
    column: a second request or a KV split each cost a merge.
    """
    tiles = max(batch, 1) * columns
    team_log2 = min(max(sms * warps // tiles, fewest), warps).bit_length() - 1
    most, count = (max((n * warps >> team_log2) // columns, 1) for n in (sms, all_sms))
    batch = max(batch, 1)
    even = most // batch * batch if batch <= most else -(-batch // -(-batch // most))
    return team_log2, count, even if even >= most * (1 - idle) else 0
