"""What must be set before vLLM or Triton is imported. Child processes inherit it."""

import atexit
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

from benchmarks.engines.privacy import PRIVATE
from cute_core.runtime.gpus import device_count

HERE = Path(__file__).parent
ON_GPU = device_count() > 0

_ON_CPU = {
    # vLLM's GPU model runner then runs as it is, with its Triton kernels in the interpreter.
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # or vLLM turns Triton off, for want of a driver
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
_ON_GPU = {  # each would compile for minutes
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}


def set_up():
    os.environ.update(PRIVATE, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    folders = [HERE, HERE.parent, HERE.parents[1]]
    os.environ.update(_ON_GPU if ON_GPU else _ON_CPU)
    if not ON_GPU:
        folders.append(_announce_platform())
    sys.path.append(str(folders[-1]))
    paths = [*map(str, folders), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def _announce_platform():
    """vLLM finds a platform only by an entry point. Returns a folder that has one."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    (record := folder / "host_platform-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: host-platform\nVersion: 0\n")
    entry = "[vllm.platform_plugins]\nhost = vllm_environment:platform_path\n"
    (record / "entry_points.txt").write_text(entry)
    return folder


def platform_path():
    return "host_platform.HostPlatform"


def free_ports(count):
    """On the loopback interface."""
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports
