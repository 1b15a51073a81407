"""The method: replay each call's CUDA graph in turn, after evicting L2, and take the median."""

from statistics import median

import torch

from .case import MISSING, OURS, Call, Case

ROUNDS = 30
_EVICTING_FLOATS = 1 << 26


class WrongResultError(Exception):
    pass


def _captured(call: Call) -> torch.cuda.CUDAGraph:
    call(), call()  # compile, tune and allocate outside the graph
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph


def _microseconds(graphs: dict[str, torch.cuda.CUDAGraph]) -> dict[str, float]:
    evictor = torch.ones(_EVICTING_FLOATS, device="cuda")
    events = {
        (turn, name): [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        for turn in range(ROUNDS)
        for name in graphs
    }
    for (_, name), (start, end) in events.items():
        evictor.sum()
        start.record()
        graphs[name].replay()
        end.record()
    torch.cuda.synchronize()
    return {
        name: 1e3 * median(torch.cuda.Event.elapsed_time(*events[t, name]) for t in range(ROUNDS))
        for name in graphs
    }


def measure(case: Case) -> tuple[dict[str, float], dict[str, str]]:
    """The time of each call that ran, and why each other peer did not."""
    graphs, absent = {}, {}
    if case.ours and case.check:
        if not (share := case.check(case.ours())) <= 1:
            raise WrongResultError(f"the error is {share:.2f} times its limit")
        graphs[OURS] = _captured(case.ours)
    calls = {}  # a graph does not keep its call's tensors alive
    for name, make in case.peers.items():
        try:
            calls[name] = make()
            graphs[name] = _captured(calls[name])
        except ImportError:
            absent[name] = MISSING
        except (RuntimeError, TypeError, AssertionError) as error:
            absent[name] = f"refused: {repr(error)[:120]}"
    return _microseconds(graphs), absent
