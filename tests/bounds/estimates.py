"""Figures for the peers that the simulator cannot run, as their kernels are CUDA C++.

Each is for one unit only, so the peer's true bound can be higher, and ours is judged strictly.
"""

from ptxsim.rates import B200, Cycles

from .problem import LATENT, ROTARY, Bound, Problem, microseconds

FLASHMLA, DEEPGEMM = "FlashMLA (estimate)", "DeepGEMM (estimate)"
DENSE_FLASHINFER = "FlashInfer, dense (estimate)"
#: Stands in where no peer that can be counted serves a case.
ANY_KERNEL = "Any kernel (estimate)"
#: FlashMLA's CTA pair holds 384 of a query's channels in tensor memory. On each SM, 128 keys then
#: move this much through shared memory, before any dequantising.
_PAIR_SHARED_BYTES = 344 << 10
#: The rotary channels' part of that: the keys' written and read, and the queries' read.
_ROTARY_SHARED_BYTES = 24 << 10
#: The same for FlashInfer's dense FP8 pair, as it is counted in mla/fp8-h128. It gathers nothing.
_FP8_PAIR_SHARED_BYTES = 200 << 10


def _of_one_unit(**busy: float) -> Bound:
    return Bound(Cycles(**dict.fromkeys(Cycles._fields, 0.0) | busy), terms={})


def has_simulated_latent_peer(problem: Problem) -> bool:
    is_sparse_fp8 = problem.kind == "sparse" and problem.fp8
    return problem.dims == (LATENT + ROTARY, LATENT) and not (problem.quantised or is_sparse_fp8)


def estimated_peers(problem: Problem) -> dict[str, Bound]:
    if problem.kind == "ragged logits":  # with 128 keys on M, its MMAs have no padding
        cycles = problem.flops / B200.tensor_flops["tcgen05", "e4m3"]
        return {DEEPGEMM: _of_one_unit(tensor=microseconds(cycles, B200))}
    is_sparse, has_rotary = problem.kind == "sparse", problem.dims[0] > problem.dims[1]
    if is_sparse and problem.heads == 128:
        library, size = FLASHMLA, _PAIR_SHARED_BYTES - _ROTARY_SHARED_BYTES * (not has_rotary)
        if problem.fp8:
            library, size = DENSE_FLASHINFER, _FP8_PAIR_SHARED_BYTES
        blocks = problem.requests * problem.queries * problem.keys // 128
        cycles = 2 * blocks * size / B200.shared_bytes
        return {library: _of_one_unit(shared=microseconds(cycles, B200))}
    keys_alone = _of_one_unit(memory=problem.kv_bytes / B200.dram_bytes_per_second * 1e6)
    if is_sparse and problem.quantised:  # it dequantises while the next records load
        return {FLASHMLA: keys_alone}
    if problem.kind in ("mla", "sparse") and not has_simulated_latent_peer(problem):
        return {ANY_KERNEL: keys_alone}
    return {}
