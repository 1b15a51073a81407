"""Runs a script that is written for CuPy: NumPy stands in for it, and the simulator for the GPU."""

import runpy
import sys
from types import ModuleType, SimpleNamespace

import numpy as np

from cute_core.runtime.launch import hooked
from ptxsim.hook import SimulatedGpu

cupy = sys.modules["cupy"] = ModuleType("cupy")
cupy.__getattr__, cupy.asnumpy = lambda name: getattr(np, name), np.asarray
cupy.cuda = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=0))
np.random.seed(0)
with hooked(gpu := SimulatedGpu("sm_90a")):
    runpy.run_path(sys.argv[1], run_name="__main__")
assert gpu.launches
