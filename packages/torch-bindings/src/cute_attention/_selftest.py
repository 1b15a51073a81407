"""`cute-attention selftest`: every kernel against the reference, in a process that may hang."""

import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from itertools import product
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import torch

import cute_core
from cute_core.device import get_device
from cute_fmha_prefill.plan import HEAD_DIMS, kernel_spec

from . import reference
from ._arguments import dtype_name
from ._attention import attention

_LIMITS = {torch.bfloat16: 5e-3, torch.float16: 1e-3}
_LSE_LIMIT = 1e-3
_USUAL_DIMS = [*zip(HEAD_DIMS, HEAD_DIMS, strict=True), (192, 128)]
_START_SECONDS = 120  # for a worker to import PyTorch and reach the GPU
_MARK = "selftest: "


class SelftestError(RuntimeError):
    pass


class Case(NamedTuple):
    dtype: torch.dtype
    dims: tuple[int, int]
    ragged: bool
    masked: bool

    def __str__(self) -> str:
        layout, mask = "ragged" if self.ragged else "dense", "masked" if self.masked else "full"
        return f"{dtype_name(self.dtype):9}{self.dims[0]:>3}/{self.dims[1]:<4}{layout:7}{mask:7}"


def cases(quick: bool) -> list[Case]:
    dtypes = [torch.bfloat16] if quick else list(_LIMITS)
    dims = _USUAL_DIMS if quick else list(product(HEAD_DIMS, HEAD_DIMS))
    return [Case(*case) for case in product(dtypes, dims, (False, True), (False, True))]


def verdict(case: Case, device: str = "cuda", tokens: int = 1500) -> str:
    """By default there are more tiles than SMs, and more key blocks than stages."""
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(2, tokens, heads, dim, device=device)
        for heads, dim in ((20, case.dims[0]), (4, case.dims[0]), (4, case.dims[1]))
    )
    k *= torch.linspace(4, 0.5, tokens, device=device)[:, None, None]  # so that rescaling happens
    q, k, v = (x.to(case.dtype) for x in (q, k, v))
    k[1, -7:] = v[1, -7:] = torch.nan
    lengths = torch.tensor([tokens, tokens - 7, 0, tokens, 2 * tokens - 5], device=device).int()
    options: dict[str, Any] = {"seqused_k": lengths[:2], "return_lse": True}
    options |= {"causal": True, "window": (tokens // 2, None)} if case.masked else {}
    if case.ragged:
        q, options["cu_seqlens_q"] = q.flatten(0, 1), lengths[2:]
    out, lse = attention(
        q, k, v, out=q.new_full((*q.shape[:-1], case.dims[1]), torch.nan), **options
    )
    exact, exact_lse = reference.attention(q.double(), k.double(), v.double(), **options)
    error, limit = out.double() - exact, _LIMITS[case.dtype]
    overall = float(error.norm() / exact.norm())
    rows_hold = (error.norm(dim=-1) <= 3 * limit * exact.norm(dim=-1)).all()
    lse_holds = torch.allclose(lse.double(), exact_lse, atol=_LSE_LIMIT, rtol=0)
    if overall <= limit and rows_hold and lse_holds:
        return f"ok, error {overall:.1e}"
    return f"WRONG: error {overall:.1e}, rows hold: {bool(rows_hold)}, LSE holds: {lse_holds}"


def _work(quick: str, ordinal: str, first: str) -> None:
    """The worker. It stops at an exception, since a CUDA error spoils the whole context."""
    torch.zeros(1, device=f"cuda:{ordinal}")
    print(f"{_MARK}ready", flush=True)
    for case in cases(quick == "True")[int(first) :]:
        try:
            print(f"{_MARK}{verdict(case, f'cuda:{ordinal}')}", flush=True)
        except Exception as error:
            print(f"{_MARK}ERROR: {repr(error)[:200]}", flush=True)
            return


def _listen(worker: "subprocess.Popen[str]", lines: SimpleQueue[str]) -> None:
    for line in worker.stdout or ():
        if line.startswith(_MARK):
            lines.put(line.removeprefix(_MARK).strip())
    lines.put(f"CRASH: exit status {worker.wait()}")


def supervise(command: Sequence[str], count: int, timeout: float) -> Iterator[str]:
    """`count` verdicts from workers, each told where to start. A failed one is replaced."""
    done = 0
    while done < count:
        worker = subprocess.Popen([*command, str(done)], stdout=subprocess.PIPE, text=True)
        lines: SimpleQueue[str] = SimpleQueue()
        threading.Thread(target=_listen, args=(worker, lines), daemon=True).start()
        try:
            line = _next_line(lines, _START_SECONDS)
            if line != "ready":
                raise SelftestError(f"the test process did not start ({line})")
            while done < count and not line.startswith(("ERROR", "CRASH", "HANG")):
                yield (line := _next_line(lines, timeout))
                done += 1
        finally:
            worker.kill()


def _next_line(lines: SimpleQueue[str], timeout: float) -> str:
    try:
        return lines.get(timeout=timeout)
    except Empty:
        return f"HANG: no answer in {timeout:g} s"


def selftest(*, timeout: float, quick: bool) -> None:
    if not torch.cuda.is_available():
        raise SelftestError("selftest needs a GPU, and none was found")
    device, chosen = get_device(torch.cuda.current_device()), cases(quick)
    cute_core.precompile(
        kernel_spec(device.arch, dtype_name(c.dtype), *c.dims, c.ragged, c.masked) for c in chosen
    )
    script = f"import sys; from {__name__} import _work; _work(*sys.argv[1:])"
    command = [sys.executable, "-c", script, str(quick), str(device.ordinal)]
    print(f"\nattention on {device.name}:")
    failures = 0
    for case, line in zip(chosen, supervise(command, len(chosen), timeout), strict=True):
        print(case, line, flush=True)
        failures += not line.startswith("ok")
    print(f"{len(chosen) - failures} passed, {failures} failed")
    if failures:
        raise SelftestError("please paste all of the above into a bug report")
