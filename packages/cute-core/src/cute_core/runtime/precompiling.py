"""Fills the kernel cache ahead of time, on several cores and without a GPU."""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import filterfalse
from queue import SimpleQueue

from ..errors import CompileError
from . import cache
from .spec import Spec
from .toolchain import find_linker

_BAR_WIDTH = 30
# Unlike a multiprocessing pool, this does not run the caller's script again.
_SERVE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _serve; _serve()"
# Closing a worker's input would not end it while a forked child has a copy of the pipe.
_STOP = b"\0"


def _serve() -> None:
    """A worker: compiles each spec on standard input, and answers with None or what went wrong."""
    with open(0, "rb") as specs, open(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # what the compiler prints is no answer
        while specs.peek(1)[:1] not in (b"", _STOP):
            failure = None
            try:
                cache.fetch(pickle.load(specs), always_compile_misses=True)
            except Exception as error:
                failure = str(error)
            pickle.dump(failure, answers)
            answers.flush()


def _ask(worker: "subprocess.Popen[bytes]", spec: Spec) -> None:
    assert worker.stdin and worker.stdout
    try:
        pickle.dump(spec, worker.stdin)
        worker.stdin.flush()
        failure = pickle.load(worker.stdout)
    except (OSError, EOFError):
        failure = "the compiler's process died"
    if failure is not None:
        raise CompileError(f"cannot compile {spec}: {failure}")


def _compile_in_workers(specs: list[Spec], jobs: int) -> Iterable[None]:
    command = [sys.executable, "-c", _SERVE, *sys.path]
    pipes = subprocess.PIPE
    workers = [subprocess.Popen(command, stdin=pipes, stdout=pipes) for _ in range(jobs)]
    idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def compile_one(spec: Spec) -> None:
        worker = idle.get()
        try:
            _ask(worker, spec)
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(jobs)
    try:
        yield from (
            done.result() for done in as_completed(pool.submit(compile_one, s) for s in specs)
        )
    finally:
        pool.shutdown(cancel_futures=True)
        for worker in workers:
            worker.communicate(_STOP)


def _can_be_imported(spec: Spec) -> bool:
    return type(spec).__module__ != "__main__" and "<locals>" not in type(spec).__qualname__


def _compile(specs: list[Spec], jobs: int) -> Iterable[None]:
    """Even one job is a worker's: the DSL starts the CUDA driver, which spoils later forks."""
    if shared := list(filter(_can_be_imported, specs)):
        yield from _compile_in_workers(shared, min(jobs, len(shared)))
    for spec in filterfalse(_can_be_imported, specs):
        cache.fetch(spec, always_compile_misses=True)
        yield None


def _show(done: int, total: int, seconds: float) -> None:
    bar = "#" * (_BAR_WIDTH * done // total)
    end = "\r" if sys.stderr.isatty() and done < total else "\n"
    line = f"compiling [{bar:<{_BAR_WIDTH}}] {done}/{total} kernels, {seconds:.0f} s"
    print(line, end=end, file=sys.stderr, flush=True)


def precompile(specs: Iterable[Spec], *, jobs: int | None = None, progress: bool = True) -> int:
    """Compile the specs that the cache lacks, and return how many those were.

    `jobs` processes share the work, one per core by default, so this one does not start the CUDA
    driver. Only classes that they cannot import, those of a script or a function, are compiled
    here. This compiles under `CUTE_KERNEL_COMPILE=never` too.
    """
    if jobs is not None and jobs < 1:
        raise ValueError(f"jobs must be at least 1, got {jobs}")
    missing = [spec for spec in dict.fromkeys(specs) if not cache.contains(spec)]
    if not missing:
        return 0
    cache.require_writable()
    find_linker()
    for spec in {type(spec): spec for spec in missing}.values():
        cache.require_unchanged(spec)  # the workers import what is on disk now
    steps = _compile(missing, jobs or len(os.sched_getaffinity(0)))
    start = time.monotonic()
    if progress:
        _show(0, len(missing), 0)
    for done, _ in enumerate(steps, 1):
        if progress:
            _show(done, len(missing), time.monotonic() - start)
    for spec in filterfalse(cache.contains, missing):
        cache.require_unchanged(spec)
        raise CompileError(
            f"the kernels could not be stored in {cache.folder()}; is the disk full?"
        )
    return len(missing)
