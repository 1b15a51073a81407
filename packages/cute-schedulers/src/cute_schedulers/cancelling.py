"""The exchange behind `LaunchControl`: the hardware's answer and two barriers in shared memory."""

from cutlass import Boolean, Int32, Int64, Int128, cute

from cute_core.device.pipeline import shared_pointer
from cute_core.ptx import Value, asm

_ANSWER_BYTES = 16
_ANSWERED, _ASKED = _ANSWER_BYTES, _ANSWER_BYTES + 8


def set_up(scratch: Value, cluster: int) -> None:
    first_thread = cute.arch.thread_idx()[0] == 0
    for offset, arrivals in ((_ANSWERED, 1), (_ASKED, cluster)):
        asm(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", scratch + offset, when=first_thread)
    cute.arch.mbarrier_init_fence()


@cute.jit
def cancel_cluster(scratch: Value, cluster: int, attempt: Value) -> tuple[Value, Value]:
    """Whether a cluster was cancelled, and the index of its CTA that has this one's rank."""
    answer, rank = shared_pointer(Int128, scratch, 16), cute.arch.block_idx()[0] % cluster
    answered = shared_pointer(Int64, scratch + _ANSWERED, 8)
    asked = shared_pointer(Int64, scratch + _ASKED, 8)
    # The first CTA asks once all have read the last answer and expect the next.
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(answered, _ANSWER_BYTES)
        cute.arch.mbarrier_arrive(asked, peer_cta_rank_in_cluster=0 if cluster > 1 else None)
    if rank == 0:
        cute.arch.mbarrier_wait(asked, attempt & 1)
        with cute.arch.elect_one():
            cute.arch.issue_clc_query(answered, answer)
    cute.arch.mbarrier_wait(answered, attempt & 1)
    place = cute.arch.clc_response(answer)
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_warp()
    return Boolean(place[3] != 0), Int32(place[0]) + rank
