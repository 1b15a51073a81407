"""Runs a simulator `Launch` on a real GPU, through the CUDA driver."""

import ctypes
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p

import numpy as np

from cute_core.runtime.gpus import _call, made_current
from ptxsim import TensorMap, extent_of

_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_DATA_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # the unsigned CUtensorMapDataType of each size


def extents_of(launch):
    arrays = [extent_of(a) for a in launch.arguments if isinstance(a, np.ndarray)]
    return sorted({*launch.extents, *arrays})


def read(extents):
    return [np.frombuffer(ctypes.string_at(a, b - a), np.uint8).copy() for a, b in extents]


def _encode(layout, address):
    capacity = np.zeros(256, np.uint8)
    encoded = capacity[-capacity.ctypes.data % 64 :][:128]
    rank = len(layout.sizes)
    _call(
        "cuTensorMapEncodeTiled",
        c_void_p(encoded.ctypes.data),
        _DATA_TYPES[layout.element_bytes],
        rank,
        c_void_p(address),
        (c_uint64 * 5)(*layout.sizes),
        (c_uint64 * 5)(*layout.strides),
        (c_uint32 * 5)(*layout.box),
        (c_uint32 * 5)(*[1] * rank),
        0,
        (0, 32, 64, 128).index(layout.swizzle),
        0,
        0,
    )
    return encoded


def run_on_gpu(launch):
    """The bytes of `extents_of(launch)` after the kernel. The host's memory is left as it was."""
    extents = extents_of(launch)
    copies, pointers = read(extents), [c_uint64() for _ in extents]

    def moved(address):
        return next(
            pointer.value + address - start
            for (start, stop), pointer in zip(extents, pointers, strict=True)
            if start <= address < stop
        )

    def packed(argument):
        if isinstance(argument, TensorMap):
            return _encode(argument, moved(argument.address))
        is_array = isinstance(argument, np.ndarray)
        return np.array([moved(argument.ctypes.data) if is_array else argument], np.uint64)

    with made_current(0):
        for copy, pointer in zip(copies, pointers, strict=True):
            _call("cuMemAlloc_v2", byref(pointer), c_size_t(copy.size))
            _call("cuMemcpyHtoD_v2", pointer, c_void_p(copy.ctypes.data), c_size_t(copy.size))
        module, function = c_void_p(), c_void_p()
        _call("cuModuleLoadData", byref(module), launch.ptx.encode())
        _call("cuModuleGetFunction", byref(function), module, b"snippet")
        _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, launch.shared_bytes)
        values = [packed(argument) for argument in launch.arguments]
        table = (c_void_p * len(values))(*(value.ctypes.data for value in values))
        shape = (*launch.grid, *launch.block, launch.shared_bytes)
        _call("cuLaunchKernel", function, *shape, None, table, None)
        _call("cuCtxSynchronize")
        for copy, pointer in zip(copies, pointers, strict=True):
            _call("cuMemcpyDtoH_v2", c_void_p(copy.ctypes.data), pointer, c_size_t(copy.size))
            _call("cuMemFree_v2", pointer)
        _call("cuModuleUnload", module)
    return copies
