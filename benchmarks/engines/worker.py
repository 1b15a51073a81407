"""An engine in a process of its own."""

import multiprocessing
import os
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

from .loads import WARM_UP, Request
from .models import Model
from .privacy import PRIVATE

_llm: Any = None


def _start(model: Model, backend: str | None, inductor: bool) -> None:
    global _llm
    os.environ.update(PRIVATE, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from . import runs

    _llm = runs.start(model, backend, inductor)


def _measure(function: str, load: list[Request]) -> Any:
    from . import runs

    return getattr(runs, function)(_llm, load)


class Worker:
    """It starts in the background."""

    def __init__(self, model: Model, backend: str | None, inductor: bool) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._starting: list[Future[Any]] = [
            self._process.submit(_start, model, backend, inductor),
            self._process.submit(_measure, "whole_run", WARM_UP),
        ]

    def wait(self) -> None:
        """Raises what its start did."""
        for step in self._starting:
            step.result()

    def measure(self, function: str, load: list[Request]) -> Any:
        """`function` is one of `runs`."""
        return self._process.submit(_measure, function, load).result()

    def close(self) -> None:
        self._process.shutdown()
