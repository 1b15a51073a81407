"""The warp that issues S = K @ Q.T, and the warp groups that sum S's heads into logits."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell

from .._cache import hash_in_order
from .._logits_inputs import float32_scale, ue8m0
from .pipelines import (
    TILE,
    KeyPipeline,
    ScorePipeline,
    TaskPipeline,
    arrive,
    range_of,
    read_record,
    read_task,
    stage,
    task_of,
    wait_empty,
    wait_full,
)

_CHUNK = gl.constexpr(32)  # columns of one load from tensor memory
_SUMS = gl.constexpr(4)  # partial sums of a token: two chains of packed FMAs
_KEYS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))

#: sums += relu(s) * weights, on four columns: $0-3 are the new sums, then s, weights and sums.
#: The packed add and FMA share a pipe, and `max` has another. With either ReLU alone, that pipe
#: would be as busy as the tensor core. So two columns take `max`, and two take s + |s|, for which
#: their weights are halved; the assembler folds `abs` into the add. Both keep NaN.
_ADD_FOUR = gl.constexpr("""{
.reg .f32 low, high;
.reg .b64 term, size, weight, sum;
max.NaN.f32 low, $4, 0f00000000;
max.NaN.f32 high, $5, 0f00000000;
mov.b64 term, {low, high};
mov.b64 weight, {$8, $9};
mov.b64 sum, {$12, $13};
fma.rn.f32x2 sum, term, weight, sum;
mov.b64 {$0, $1}, sum;
abs.f32 low, $6;
abs.f32 high, $7;
mov.b64 size, {low, high};
mov.b64 term, {$6, $7};
add.rn.f32x2 term, term, size;
mov.b64 weight, {$10, $11};
mov.b64 sum, {$14, $15};
fma.rn.f32x2 sum, term, weight, sum;
mov.b64 {$2, $3}, sum;
}""")
_OPERANDS = gl.constexpr(",".join(["=f"] * 4 + ["f"] * 12))
_ADD_PAIRS = gl.constexpr("""{
.reg .b64 left, right;
mov.b64 left, {$2, $3};
mov.b64 right, {$4, $5};
add.rn.f32x2 left, left, right;
mov.b64 {$0, $1}, left;
}""")
#: The manual asks for these around a barrier that orders tensor memory. Triton leaves them out.
_FENCE_BEFORE = gl.constexpr("tcgen05.fence::before_thread_sync; mov.b32 $0, 0;")
_FENCE_AFTER = gl.constexpr("tcgen05.fence::after_thread_sync; mov.b32 $0, 0;")


class Logits(NamedTuple):
    out: gl.tensor
    stride: gl.tensor
    from_start: gl.tensor  # 1 if a row's first key is in column 0


@gluon.jit
def _fence(TEXT: gl.constexpr) -> None:
    gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def multiply(tasks: TaskPipeline, keys: KeyPipeline, scores: ScorePipeline) -> None:
    done, count = 0, 0  # tasks and tiles
    task = read_task(tasks, tasks.full, done)
    while task.first_key < task.end_key:
        q = stage(tasks.q, done).permute((1, 0))
        for _ in range(task.first_key, task.end_key, TILE):
            wait_full(keys.full, count)
            wait_empty(scores.empty, count)
            _fence(_FENCE_AFTER)
            blackwell.tcgen05_mma(
                stage(keys.k, count),
                q,
                stage(scores.s, count),
                use_acc=False,
                # The last arrival must be one that a warp waits for before the program ends.
                mbarriers=[stage(keys.empty, count), stage(scores.full, count)],
            )
            count += 1
        done += 1
        task = read_task(tasks, tasks.full, done)


@gluon.constexpr_function
def _rows(columns: int) -> gl.BlockedLayout:
    """A thread holds one key's columns, as `tcgen05.ld` of shape 32x32b gives them."""
    return gl.BlockedLayout([1, columns], [32, 1], [4, 1], [0, 1])


@gluon.jit
def _halves(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Of the columns. No register moves."""
    HALF: gl.constexpr = x.shape[1] // 2
    left, right = x.reshape((TILE, 2, HALF)).permute((0, 2, 1)).split()
    left = gl.convert_layout(left, _rows(HALF), assert_trivial=True)
    return left, gl.convert_layout(right, _rows(HALF), assert_trivial=True)


@gluon.jit
def _add_terms(sums: gl.tensor, s: gl.tensor, weights: gl.tensor) -> gl.tensor:
    if s.shape[1] > _SUMS:
        s_halves, weight_halves = _halves(s), _halves(weights)
        sums = _add_terms(sums, s_halves[0], weight_halves[0])
        return _add_terms(sums, s_halves[1], weight_halves[1])
    else:
        return gl.inline_asm_elementwise(
            _ADD_FOUR, _OPERANDS, [s, weights, sums], gl.float32, is_pure=True, pack=4
        )


@gluon.jit
def _total(sums: gl.tensor) -> gl.tensor:
    left, right = _halves(sums)
    pair = gl.inline_asm_elementwise(
        _ADD_PAIRS, "=f,=f,f,f,f,f", [left, right], gl.float32, is_pure=True, pack=2
    )
    return gl.convert_layout(gl.sum(pair, 1), _KEYS, assert_trivial=True)


@gluon.jit
def scaled_for_sums(weights: gl.tensor, column: gl.tensor) -> gl.tensor:
    """What `_ADD_FOUR` expects."""
    return gl.where(column % _SUMS < 2, weights, 0.5 * weights)


@gluon.jit
def _read_weights(
    weights: gl.shared_memory_descriptor,
    FIRST: gl.constexpr,
    COLUMNS: gl.constexpr,
    CHUNK: gl.constexpr,
) -> gl.tuple:
    """A (TILE, CHUNK) tensor for each chunk. They stay in registers for the whole task."""
    chunks: gl.tuple = ()
    for column in gl.static_range(FIRST, FIRST + COLUMNS, CHUNK):
        chunk = weights.slice(column, CHUNK).load(gl.SliceLayout(0, _rows(CHUNK)))
        chunks += (chunk[None, :].broadcast_to((TILE, CHUNK)),)
    return chunks


@gluon.jit
def _find_own_lanes(s: blackwell.tensor_memory_descriptor, never: gl.tensor) -> None:
    """A store that does not happen.

    An access to tensor memory starts with a shuffle for the warp's number. Triton reuses an earlier
    access's but lifts none out of a loop, where it would come between each wait and its first load.
    """
    s.slice(0, _SUMS).store(gl.zeros((TILE, _SUMS), gl.float32, _rows(_SUMS)), never)


@gluon.jit
def sum_heads(
    pipelines: gl.tuple,
    logits: Logits,
    GROUP: gl.constexpr,
    GROUPS: gl.constexpr,
    ALL_TOKENS: gl.constexpr,
    UE8M0: gl.constexpr,
) -> None:
    """Warp group `GROUP` of `GROUPS` takes its share of every tile's tokens."""
    tasks, keys, scores = pipelines
    TOKENS: gl.constexpr = ALL_TOKENS // GROUPS
    HEADS: gl.constexpr = scores.s.shape[2] // ALL_TOKENS
    CHUNK: gl.constexpr = min(HEADS, _CHUNK)
    CHUNKS: gl.constexpr = HEADS // CHUNK  # of a token
    FIRST: gl.constexpr = GROUP * TOKENS * HEADS
    done, count = 0, 0  # tasks and tiles
    record = read_record(tasks, tasks.full, done)
    task = task_of(record)
    _find_own_lanes(scores.s.index(0), never=task.first_key < 0)
    while task.first_key < task.end_key:
        weights = _read_weights(stage(tasks.weights, done), FIRST, TOKENS * HEADS, CHUNK)
        rows: gl.tuple = ()  # each token's first logit, first key and number of keys
        for token in gl.static_range(GROUP * TOKENS, (GROUP + 1) * TOKENS):
            start, end = range_of(record, token)
            row = (task.first_row + token).to(gl.int64)
            origin = logits.out + row * logits.stride + (1 - logits.from_start) * start
            rows += ((origin, start, (end - start).to(gl.uint32)),)

        for first in range(task.first_key, task.end_key, TILE):
            wait_full(scores.full, count)
            _fence(_FENCE_AFTER)
            scale = stage(keys.scales, count).load(_KEYS)
            scale = ue8m0(scale) if UE8M0 else float32_scale(scale)
            s, key = stage(scores.s, count), first + gl.arange(0, TILE, _KEYS)
            for token in gl.static_range(TOKENS):
                sums = gl.zeros((TILE, _SUMS), gl.float32, _rows(_SUMS))
                for chunk in gl.static_range(token * CHUNKS, (token + 1) * CHUNKS):
                    columns = s.slice(FIRST + chunk * CHUNK, CHUNK).load(_rows(CHUNK))
                    if chunk == TOKENS * CHUNKS - 1:
                        _fence(_FENCE_BEFORE)
                        arrive(scores.empty, count)
                    sums = _add_terms(sums, columns, weights[chunk])
                place = key - rows[token][1]
                seen = place.to(gl.uint32) < rows[token][2]  # a key before the range wraps
                gl.store(rows[token][0] + place, _total(sums) * scale, seen)
            count += 1

        arrive(tasks.empty, done)
        done += 1
        record = read_record(tasks, tasks.full, done)
        task = task_of(record)


hash_in_order(globals())
