"""A cross-section of the benchmark in a given number of seconds, with each peer in its own process.

Compiling takes far longer than timing. So first all the workers try their cases at once, which
also finds the calls that crash or hang. Then they take turns on the GPU to time those that ran.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import torch

from cute_attention._cli.worker import Worker, WorkerLostError, WorkerStartError, healthy_first

from .. import gpu, report
from ..case import OURS
from ..report import Result

#: Each kernel family comes early, since a slow host does not reach the end.
CASES = """
    ceiling/matmul ceiling/read decode/b64-2k prefill/b1-8k unpaged/mha-8k-full mla/h128-b64-4k
    train/gqa-b1-8k sparse/h16-b64-32k indexer/paged-b64-32k mixed/q2k-of-8k-b64 fp8-all/b64-2k
    unpaged/gqa-16k mla/h16-b64-2k sparse-fp8/h128-b128-q2 indexer/ragged-4k-of-32k topk/b64-32k
    decode/b1-8k fp8-cache/b64-2k prefill/b1-512 fp8/gqa-16k unpaged/d192-128-8k unpaged/d256-8k
    unpaged/d64-4k chunk/q512-b1-8k spec4/b64-2k decode-tp8/b64-2k-ragged decode-oss/b64-2k
    window/w1k-prefill-b1-8k mla/h16-b1-32k mla-fp8/h128-b128-4k sparse-prefill/h128
    train/mha-full-b2-8k train/d256-b2-4k wide/d512-4k
""".split()  # noqa: SIM905
_TRIAL_SHARE = 0.6  # of the time
_CALL_SECONDS = 60  # for a call that compiles no peer's kernel
_LAST_CALL_SHARE = 0.15  # of the trials' time. A worker that is stopped loses what it has compiled
_CLOSING_SECONDS = 8  # for the summary, and for the workers to end
_OUT_OF_TIME = "not reached in time"


def _teams(jobs: int) -> dict[tuple[str, ...], int]:
    """How many workers each set of peers gets: several if it compiles a kernel for each shape."""
    most = {
        (OURS,): 3,
        ("fa4",): 4,
        ("fi-trtllm" if gpu.is_blackwell() else "fi-xqa",): 1,
        ("cudnn",): 1,
        ("cudnn-dsl", "cudnn-mla"): 2,
        ("flashmla", "deepgemm"): 1,
    }
    return {peers: max(1, count * jobs // sum(most.values())) for peers, count in most.items()}


class Lane:
    """A worker, the peers that it calls, and its share of the cases.

    Its calls wait in `turns` with other lanes', as each takes a core and the GPU's memory.
    """

    def __init__(
        self, command: Sequence[str], peers: tuple[str, ...], cases: Sequence[str], turns: Executor
    ):
        self.worker, self.peers, self.cases, self.turns = Worker(command), peers, cases, turns
        self.trials: dict[str, Result] = {}

    def measure(self, case: str, end: float, *, limit: float, with_ours: bool) -> Result:
        """A worker that is lost is given as the reason for the lane's first name."""

        def ask() -> Result | None:
            request = {"case": case, "peers": self.peers, "with_ours": with_ours}
            left = end - time.monotonic()
            return Result(**self.worker.ask(request, min(limit, left))) if left > 0 else None

        why = _OUT_OF_TIME
        if (left := end - time.monotonic()) > 0:
            try:
                self.worker.start(left)
                if result := self.turns.submit(ask).result():
                    return result
            except (WorkerLostError, WorkerStartError) as error:
                if time.monotonic() < end:
                    why = f"failed ({error})"
                else:
                    why = f"{_OUT_OF_TIME} (it was starting, compiling or hung)"
        return Result(case, 0, 0, us={}, absent={self.peers[0]: why})

    def try_all(self, end: float) -> None:
        """Peers run without us here, so that a crash has one suspect."""
        is_ours, seconds = self.peers == (OURS,), end - time.monotonic()
        limit = _CALL_SECONDS if is_ours else seconds  # FlashInfer's first call can take minutes
        losses: Counter[str] = Counter()
        for case in healthy_first(self.cases, report.family, losses):
            has_time = end - time.monotonic() > _LAST_CALL_SHARE * seconds
            trial = self.measure(case, end if has_time else 0, limit=limit, with_ours=is_ours)
            self.trials[case] = trial
            losses[report.family(case)] += _why(trial, self.peers[0]).startswith("failed")


def _why(result: Result, name: str) -> str:
    return result.absent.get(name, "")


def _timed(case: str, lanes: Sequence[Lane], end: float) -> Result:
    """As in `timing.measure`, our time is the one beside the fastest peer."""
    ours, *others = (lane for lane in lanes if case in lane.cases)
    if not (trial := ours.trials[case]).us:
        return trial
    pairs, absent = [], dict[str, str]()
    for lane in others:
        result = lane.trials[case]
        if result.us:
            result = lane.measure(case, end, limit=_CALL_SECONDS, with_ours=True)
            pairs += [result] if result.best_peer else []
        absent |= result.absent
    if not pairs:
        alone = ours.measure(case, end, limit=_CALL_SECONDS, with_ours=True)
        return replace(alone, absent=absent | alone.absent)
    fastest = min(pairs, key=lambda pair: min(pair.peers_us.values()))
    peers_us = {name: us for pair in pairs for name, us in pair.peers_us.items()}
    return replace(fastest, us={OURS: fastest.us[OURS], **peers_us}, absent=absent)


def run(
    command: Sequence[str],
    teams: dict[tuple[str, ...], int],
    cases: Sequence[str],
    *,
    seconds: float,
    jobs: int,
) -> list[Result]:
    """`command` starts a worker, and the first of the `teams` is ours."""
    start, own_jobs = time.monotonic(), teams[(OURS,)]
    # Ours never wait for a peer's compiler, as a peer is timed only beside a call of ours.
    own_turns, turns = ThreadPoolExecutor(own_jobs), ThreadPoolExecutor(jobs - own_jobs)
    lanes = [
        Lane(command, peers, cases[index::count], own_turns if peers == (OURS,) else turns)
        for peers, count in teams.items()
        for index in range(count)
    ]
    results = []
    with own_turns, turns, ExitStack() as stack:
        for lane in lanes:
            stack.enter_context(closing(lane.worker))
        print(f"Compiling and trying {len(cases)} cases in {len(lanes)} processes.", flush=True)
        with ThreadPoolExecutor(len(lanes)) as pool:
            list(pool.map(lambda lane: lane.try_all(start + _TRIAL_SHARE * seconds), lanes))
        print(f"That took {time.monotonic() - start:.0f} s.\n\n{report.HEADER}", flush=True)
        for case in cases:
            results.append(_timed(case, lanes, start + seconds))
            print(report.row(results[-1]), flush=True)
        print(f"\n{report.summary(results)}", flush=True)
    return results


def main(deadline: float, jobs: int) -> str | None:
    """What went wrong, if anything."""
    if not torch.cuda.is_available():
        return "No GPU was found."
    # So that the workers share FlashAttention-4's kernels, and a new worker finds them.
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    command = [sys.executable, "-m", f"{__package__}.worker"]
    seconds = deadline - time.monotonic() - _CLOSING_SECONDS
    results = run(command, _teams(jobs), CASES, seconds=seconds, jobs=jobs)
    if failed := [x.case for x in results if _why(x, OURS).startswith("failed")]:
        return f"Our own call failed in {', '.join(failed)}."
    return None if any(OURS in x.us for x in results) else "No case was reached in time."


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), int(sys.argv[2])))
