"""Timing without PyTorch, for the CuTe packages' own benchmarks."""

import sys
from collections.abc import Callable
from ctypes import byref, c_float, c_void_p
from statistics import median

from cute_core.runtime import gpus as driver
from support.target import Target


def gpu_or_exit() -> Target:
    if not driver.device_count():
        print("No GPU was found: skipped.")
        sys.exit()
    print(driver.get_device(0).name)
    return Target(driver.get_device(0), is_gpu=True)


def microseconds(call: Callable[[], object], rounds: int = 15) -> float:
    """The median GPU time of a call on the default stream. Calls are queued ahead of the GPU."""
    with driver.made_current(0):
        events = [c_void_p() for _ in range(rounds + 1)]
        call()
        for event in events:
            driver._call("cuEventCreate", byref(event), 0)
            call()
            driver._call("cuEventRecord", event, None)
        driver._call("cuCtxSynchronize")
        spans = [c_float() for _ in range(rounds)]
        for span, start, end in zip(spans, events, events[1:], strict=False):
            driver._call("cuEventElapsedTime", byref(span), start, end)
        for event in events:
            driver._call("cuEventDestroy_v2", event)
    return 1e3 * median(span.value for span in spans)
