"""Memory for kernels under test, with no framework: NumPy in, NumPy out."""

import ctypes
import weakref

import numpy as np

from cute_core.runtime import gpus as driver
from cute_core.runtime.launch import launcher
from cute_core.runtime.spec import Launch
from cute_core.runtime.tensors import CPU, CUDA, TensorInfo, _capsule_pointer, _DLTensor


class HostArray:
    """A contiguous DLPack tensor for the simulator."""

    def __init__(self, values):
        self.host = np.array(values, order="C")
        self.address = self.host.ctypes.data
        self.info = TensorInfo.contiguous(self.host.shape, self.host.dtype.name)

    def numpy(self):
        return self.host.copy()

    def __dlpack_device__(self):
        return CPU, 0

    def __dlpack__(self, **_):
        return self.host.__dlpack__()


class GpuArray(HostArray):
    """The same on GPU 0."""

    def __init__(self, values):
        super().__init__(values)
        pointer = self.pointer = ctypes.c_uint64()
        self._copy("cuMemAlloc_v2", ctypes.byref(pointer))
        self._copy("cuMemcpyHtoD_v2", pointer, ctypes.c_void_p(self.host.ctypes.data))
        self.address = pointer.value
        weakref.finalize(self, _free, pointer)

    def _copy(self, function, *pointers):
        with driver.made_current(0):
            driver._call(function, *pointers, ctypes.c_size_t(max(self.host.nbytes, 1)))
            driver._call("cuCtxSynchronize")

    def numpy(self):
        self._copy("cuMemcpyDtoH_v2", ctypes.c_void_p(self.host.ctypes.data), self.pointer)
        return super().numpy()

    def __dlpack_device__(self):
        return CUDA, 0

    def __dlpack__(self, **_):
        capsule = super().__dlpack__()
        raw = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        raw.data, raw.device[0] = self.address, CUDA
        return capsule


def _free(pointer):
    with driver.made_current(0):
        driver._call("cuMemFree_v2", pointer)


class Target:
    """Where a test's kernels run."""

    def __init__(self, device, is_gpu, simulator=None):
        self.simulator = simulator
        self.device, self.arch, self.is_gpu = device, device.arch, is_gpu
        self.array = GpuArray if is_gpu else HostArray
        self.torch_device = "cuda" if is_gpu else "cpu"

    def prepare(self, spec, grid, params, *arrays):
        """A function that runs a kernel whose `Pointer(i)` is `arrays[i]`."""
        run = launcher(Launch(spec, grid, params, tuple(x and x.info for x in arrays)), self.device)
        return lambda: run(tuple(x.address if x else 0 for x in arrays), 0)

    def launch(self, *arguments):
        self.prepare(*arguments)()
