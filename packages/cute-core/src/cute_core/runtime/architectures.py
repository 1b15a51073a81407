"""The GPU architectures that have kernels."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from ..errors import UnsupportedDeviceError

T = TypeVar("T")


class Architecture(NamedTuple):
    family: str  # the folder of the kernels that it runs
    gpus: str
    shared_bytes: int  # for one CTA
    tmem_columns: int
    run_on_hardware: bool  # else its kernels have been tested in the simulator only


#: By the compiler's name. A new one also needs its row in each kernel family's `heuristics`.
ARCHITECTURES = {
    "sm_90a": Architecture(
        family="sm90",
        gpus="H100, H200",
        shared_bytes=227 << 10,
        tmem_columns=0,
        run_on_hardware=True,
    ),
    "sm_100a": Architecture(
        family="sm100",
        gpus="B200",
        shared_bytes=227 << 10,
        tmem_columns=512,
        run_on_hardware=False,
    ),
}


def row_for(arch: str, table: Mapping[str, T], operation: str) -> T:
    """An architecture's row of the `operation`'s table."""
    if arch not in table:
        known = " and ".join(f"{name} ({ARCHITECTURES[name].gpus})" for name in table)
        raise UnsupportedDeviceError(f"{operation} has no kernel for {arch}; it runs on {known}")
    return table[arch]
