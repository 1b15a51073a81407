"""The two kernels: each names its arguments for the roles, and starts them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.blackwell import tma

from .._cache import hash_in_order
from .._threads import follow_previous_kernel
from .keys import PagedKeys, RaggedKeys, load_paged, load_ragged
from .pipelines import allocate
from .scores import Logits, multiply, sum_heads
from .tasks import Queries, Ranges, Requests, walk_ranges, walk_requests


@gluon.jit
def _call(function: gl.constexpr, arguments: gl.tuple) -> None:
    """`warp_specialize` takes no function that is itself an argument."""
    function(*arguments)


@gluon.jit
def _start_roles(
    pipelines: gl.tuple,
    logits: Logits,
    walk: gl.constexpr,
    walk_arguments: gl.tuple,
    load: gl.constexpr,
    load_arguments: gl.tuple,
    GROUPS: gl.constexpr,
    TOKENS: gl.constexpr,
    UE8M0: gl.constexpr,
    SUM_REGISTERS: gl.constexpr,
    LOADER_REGISTERS: gl.constexpr,
) -> None:
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (sum_heads, (pipelines, logits, 0, GROUPS, TOKENS, UE8M0)),
                (multiply, pipelines),
                (_call, (load, load_arguments)),
                (_call, (walk, walk_arguments)),
            ],
            worker_num_warps=[1, 1, 1],
            worker_num_regs=[LOADER_REGISTERS, LOADER_REGISTERS, LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (sum_heads, (pipelines, logits, 0, GROUPS, TOKENS, UE8M0)),
                (sum_heads, (pipelines, logits, 1, GROUPS, TOKENS, UE8M0)),
                (multiply, pipelines),
                (_call, (load, load_arguments)),
                (_call, (walk, walk_arguments)),
            ],
            worker_num_warps=[4, 1, 1, 1],
            worker_num_regs=[SUM_REGISTERS, LOADER_REGISTERS, LOADER_REGISTERS, LOADER_REGISTERS],
        )


@gluon.jit
def paged_logits(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    cache: gl.tensor,
    weights: gl.tensor,
    q_scale: gl.tensor,
    lens: gl.tensor,
    table: gl.tensor,
    schedule: gl.tensor,
    owners: gl.tensor,
    out: gl.tensor,
    batch: gl.int32,
    tokens: gl.int32,
    heads: gl.int32,
    pages: gl.int32,
    table_keys: gl.int32,
    columns: gl.int32,
    parts: gl.int32,
    splits: gl.int32,
    page_stride: gl.int64,
    weights_stride: gl.int64,
    has_q_scale: gl.int32,
    q_scale_stride: gl.int64,
    lens_stride: gl.int64,
    lens_token_stride: gl.int64,
    lens_step: gl.int32,
    table_stride: gl.int64,
    schedule_stride: gl.int64,
    has_owners: gl.int32,
    owners_stride: gl.int64,
    out_stride: gl.int64,
    DIM: gl.constexpr,
    PAGE: gl.constexpr,
    UE8M0: gl.constexpr,
    GROUPS: gl.constexpr,
    Q_STAGES: gl.constexpr,
    K_STAGES: gl.constexpr,
    S_STAGES: gl.constexpr,
    SUM_REGISTERS: gl.constexpr,
    LOADER_REGISTERS: gl.constexpr,
) -> None:
    """`k` maps the keys of `cache`, which is here a pointer to 32-bit words."""
    queries = Queries(q, weights, weights_stride, q_scale, q_scale_stride, has_q_scale, heads)
    requests = Requests(
        lens=lens,
        lens_layout=(tokens, lens_stride, lens_token_stride, lens_step, columns),
        batch=batch,
        tokens=tokens,
        owners=owners,
        owners_stride=owners_stride,
        has_owners=has_owners,
        schedule=schedule,
        schedule_stride=schedule_stride,
        parts=parts,
    )
    source = PagedKeys(
        k=k,
        scales=cache + PAGE * DIM // 4,
        page_stride=page_stride // 4,
        pages=pages,
        table=table,
        table_stride=table_stride,
        table_keys=table_keys,
    )
    tasks, k_pipeline, scores = allocate(q, GROUPS, Q_STAGES, K_STAGES, S_STAGES)
    follow_previous_kernel()  # so that top-k's launch overlaps this kernel
    logits = Logits(out, out_stride, from_start=gl.to_tensor(0))
    _start_roles(
        (tasks, k_pipeline, scores), logits,
        walk_requests, (tasks, queries, requests, splits),
        load_paged, (tasks, k_pipeline, source, PAGE),
        GROUPS, q.block_shape[1], UE8M0, SUM_REGISTERS, LOADER_REGISTERS,
    )  # fmt: skip


@gluon.jit
def ragged_logits(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    k_scale: gl.tensor,
    weights: gl.tensor,
    q_scale: gl.tensor,
    starts: gl.tensor,
    ends: gl.tensor,
    out: gl.tensor,
    tokens: gl.int32,
    heads: gl.int32,
    splits: gl.int32,
    scale_stride: gl.int64,
    weights_stride: gl.int64,
    has_q_scale: gl.int32,
    q_scale_stride: gl.int64,
    starts_stride: gl.int64,
    ends_stride: gl.int64,
    keys: gl.int32,
    columns: gl.int32,
    from_start: gl.int32,
    out_stride: gl.int64,
    UE8M0: gl.constexpr,
    GROUPS: gl.constexpr,
    Q_STAGES: gl.constexpr,
    K_STAGES: gl.constexpr,
    S_STAGES: gl.constexpr,
    SUM_REGISTERS: gl.constexpr,
    LOADER_REGISTERS: gl.constexpr,
) -> None:
    """`k_scale` is a pointer to 32-bit words."""
    queries = Queries(q, weights, weights_stride, q_scale, q_scale_stride, has_q_scale, heads)
    ranges = Ranges(starts, ends, starts_stride, ends_stride, tokens, keys, columns, from_start)
    source = RaggedKeys(k, k_scale, scale_stride)
    tasks, k_pipeline, scores = allocate(q, GROUPS, Q_STAGES, K_STAGES, S_STAGES)
    logits = Logits(out, out_stride, from_start)
    _start_roles(
        (tasks, k_pipeline, scores), logits,
        walk_ranges, (tasks, queries, ranges, splits, out, out_stride),
        load_ragged, (tasks, k_pipeline, source),
        GROUPS, q.block_shape[1], UE8M0, SUM_REGISTERS, LOADER_REGISTERS,
    )  # fmt: skip


hash_in_order(globals())
