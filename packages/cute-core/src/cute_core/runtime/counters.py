"""A zeroed int32 for each stream, for kernels that leave it zero again.

The memory comes from the driver: a framework's allocator could hand out a piece of a pool that is
later checked for leaks, or thrown away.
"""

import threading
from ctypes import byref, c_size_t, c_uint64, c_void_p

from . import launch
from .gpus import _call, made_current

_SLAB_BYTES, _SPACING = 4096, 32  # a sector each
_making = threading.Lock()
_counters: dict[tuple[int, int], int] = {}
_unused: dict[int, list[int]] = {}


def stream_counter(ordinal: int, stream: int) -> int:
    """The address of the stream's counter. The stream must not be capturing a graph."""
    if address := _counters.get((ordinal, stream)):
        return address
    if ordinal < 0 and launch._hook is not None:
        return launch._hook.counter
    with _making, made_current(ordinal):
        if (ordinal, stream) not in _counters:
            if not _unused.get(ordinal):
                _call("cuMemAlloc_v2", byref(slab := c_uint64()), c_size_t(_SLAB_BYTES))
                _unused[ordinal] = list(range(slab.value, slab.value + _SLAB_BYTES, _SPACING))
            address = _unused[ordinal].pop()
            _call("cuMemsetD32Async", c_uint64(address), 0, c_size_t(1), c_void_p(stream))
            _counters[ordinal, stream] = address
        return _counters[ordinal, stream]
