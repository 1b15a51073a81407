"""The buffers and barriers between the warps.

Each pipeline is a ring. Its producer and consumers count the items that they have passed, and a
count gives both the stage and the barrier's phase.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import mbarrier

from .._cache import hash_in_order
from .._tiles import SM100_TILE_KEYS
from .renamed import sync_role

TILE = gl.constexpr(SM100_TILE_KEYS)
#: A one-warp role's vectors: an element a lane, then the next 32.
LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
_LINEAR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_BARRIER = gl.constexpr(mbarrier.MBarrierLayout())


class Task(NamedTuple):
    """One without keys tells a role to stop."""

    first_key: gl.tensor
    end_key: gl.tensor
    first_row: gl.tensor  # of the weights and the result
    request: gl.tensor  # the page table's row


class TaskPipeline(NamedTuple):
    """A warp loads a record at once. Its quarters hold a `Task`, the tokens' starts, their ends."""

    record: gl.shared_memory_descriptor  # int32 (stages, 32 or more)
    q: gl.shared_memory_descriptor  # e4m3 (stages, tokens x heads, dim)
    weights: gl.shared_memory_descriptor  # float32 (stages, tokens x heads)
    announced: gl.shared_memory_descriptor  # `record` is written, so keys need not wait for Q
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class KeyPipeline(NamedTuple):
    """The MMA frees a stage of `k`, while the tile's scales are still to be read.

    The MMA is at most `ScorePipeline`'s stages ahead of the sums. So a ring of scales that is at
    least that much longer than `k`'s needs no barriers of its own.
    """

    k: gl.shared_memory_descriptor  # e4m3 (stages, TILE, dim)
    scales: gl.shared_memory_descriptor  # int32 (2 x stages, TILE): their bits
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class ScorePipeline(NamedTuple):
    s: blackwell.tensor_memory_descriptor  # float32 (stages, TILE, tokens x heads)
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.constexpr_function
def operand_layout(dim: int, rank: int = 2) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=dim, element_bitwidth=8, rank=rank)


@gluon.constexpr_function
def _in_each_warp(warps: int) -> gl.SliceLayout:
    """`LANES`, with a copy of the vector in every warp."""
    return gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [warps, 1], [1, 0]))


@gluon.jit
def _barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], _BARRIER)
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers


@gluon.jit
def allocate(
    q: blackwell.tma.tensor_descriptor,
    SUM_GROUPS: gl.constexpr,
    Q_STAGES: gl.constexpr,
    K_STAGES: gl.constexpr,
    S_STAGES: gl.constexpr,
) -> tuple[TaskPipeline, KeyPipeline, ScorePipeline]:
    """A role arrives once, from one thread, except that each lane does for its `cp.async`."""
    gl.static_assert(S_STAGES <= K_STAGES, "the ring of scales is too short")
    TOKENS: gl.constexpr = q.block_shape[1]
    COLUMNS: gl.constexpr = TOKENS * q.block_shape[2]
    DIM: gl.constexpr = q.block_shape[3]
    OPERAND: gl.constexpr = operand_layout(DIM)
    tasks = TaskPipeline(
        record=gl.allocate_shared_memory(gl.int32, [Q_STAGES, max(4 * TOKENS, 32)], _LINEAR),
        q=gl.allocate_shared_memory(gl.float8e4nv, [Q_STAGES, COLUMNS, DIM], OPERAND),
        weights=gl.allocate_shared_memory(gl.float32, [Q_STAGES, COLUMNS], _LINEAR),
        announced=_barriers(Q_STAGES, 1),
        full=_barriers(Q_STAGES, 2),  # Q's bytes, and the weights
        empty=_barriers(Q_STAGES, SUM_GROUPS),  # the sums end after all other roles
    )
    keys = KeyPipeline(
        k=gl.allocate_shared_memory(gl.float8e4nv, [K_STAGES, TILE, DIM], OPERAND),
        scales=gl.allocate_shared_memory(gl.int32, [2 * K_STAGES, TILE], _LINEAR),
        full=_barriers(K_STAGES, 1 + 32),
        empty=_barriers(K_STAGES, 1),
    )
    ACCUMULATOR: gl.constexpr = blackwell.TensorMemoryLayout((TILE, COLUMNS), col_stride=1)
    scores = ScorePipeline(
        s=blackwell.allocate_tensor_memory(gl.float32, [S_STAGES, TILE, COLUMNS], ACCUMULATOR),
        full=_barriers(S_STAGES, 1),
        empty=_barriers(S_STAGES, SUM_GROUPS),
    )
    blackwell.fence_async_shared()  # TMA and the tensor core arrive on these barriers too
    return tasks, keys, scores


@gluon.jit
def stage(ring: gl.shared_memory_descriptor, count: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.index(count & (ring.shape[0] - 1))


@gluon.jit
def wait_full(barriers: gl.shared_memory_descriptor, count: gl.tensor) -> None:
    mbarrier.wait(stage(barriers, count), ((count & barriers.shape[0]) != 0).to(gl.int32))


@gluon.jit
def wait_empty(barriers: gl.shared_memory_descriptor, count: gl.tensor) -> None:
    """It passes at once in the first round."""
    mbarrier.wait(stage(barriers, count), ((count & barriers.shape[0]) == 0).to(gl.int32))


@gluon.jit
def arrive(barriers: gl.shared_memory_descriptor, count: gl.tensor) -> None:
    """For the whole role."""
    sync_role()
    mbarrier.arrive(stage(barriers, count))


@gluon.jit
def element(vector: gl.tensor, index: gl.tensor) -> gl.tensor:
    """Of a vector across the lanes, by one `redux`."""
    place = gl.arange(0, vector.shape[0], vector.type.layout)
    return gl.sum(gl.where(place == index, vector, 0), 0)


@gluon.jit
def record_tokens(tasks: TaskPipeline, TOKENS: gl.constexpr) -> gl.tensor:
    """For each word of a record, the token whose range it can hold."""
    return gl.arange(0, tasks.record.shape[1], LANES) % TOKENS


@gluon.jit
def write_task(
    tasks: TaskPipeline, count: gl.tensor, task: Task, starts: gl.tensor, ends: gl.tensor
) -> None:
    """`starts` and `ends` are those of the `record_tokens`."""
    WORDS: gl.constexpr = tasks.record.shape[1]
    word = gl.arange(0, WORDS, LANES)
    record = gl.where(word < WORDS // 2, starts, ends)
    for i in gl.static_range(4):
        record = gl.where(word == i, task[i], record)
    stage(tasks.record, count).store(record)


@gluon.jit
def read_record(
    tasks: TaskPipeline, ready: gl.shared_memory_descriptor, count: gl.tensor
) -> gl.tensor:
    wait_full(ready, count)
    return stage(tasks.record, count).load(_in_each_warp(gl.num_warps()))


@gluon.jit
def task_of(record: gl.tensor) -> Task:
    return Task(element(record, 0), element(record, 1), element(record, 2), element(record, 3))


@gluon.jit
def range_of(record: gl.tensor, token: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The token's first key, and the one after its last."""
    QUARTER: gl.constexpr = record.shape[0] // 4
    return element(record, QUARTER + token), element(record, 2 * QUARTER + token)


@gluon.jit
def read_task(tasks: TaskPipeline, ready: gl.shared_memory_descriptor, count: gl.tensor) -> Task:
    return task_of(read_record(tasks, ready, count))


hash_in_order(globals())
