"""Keeps calls working when Triton's cache is damaged or cannot be written, and keys stable."""

import os
import struct
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from json import JSONDecodeError
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import triton

P = TypeVar("P")

_knobs_lock = threading.RLock()
os.register_at_fork(  # else a child would keep the lock, and the changed settings, for good
    before=_knobs_lock.acquire,
    after_in_parent=_knobs_lock.release,
    after_in_child=_knobs_lock.release,
)
#: Of an ELF header: where its two tables start; then each one's entry size and count.
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH2x")


def hash_in_order(module: dict[str, Any]) -> None:
    """A kernel's cache key depends on whether Triton has hashed its helpers before.

    Left to the order of a process's calls, it could miss what `precompile` stored.
    """
    for function in module.values():
        if isinstance(function, triton.JITFunction):
            hash(function)


def _is_whole(cubin: bytes) -> bool:
    """The driver is not told a cubin's size, and would read past a truncated one."""
    if len(cubin) < _ELF_TABLES.size or not cubin.startswith(b"\x7fELF"):
        return False
    programs, sections, *sizes = _ELF_TABLES.unpack_from(cubin)
    return max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]) <= len(cubin)


def compile_or_repair(*arguments: Any) -> Any:
    """`triton.compile`, which here replaces a truncated entry."""
    with suppress(JSONDecodeError):
        if _is_whole((kernel := triton.compile(*arguments)).asm["cubin"]):
            return kernel
    with _knobs_lock, triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        return triton.compile(*arguments)


def despite_the_cache(build: Callable[[], P]) -> P:
    """If the cache is read-only, full or past repair, `build` runs again with a temporary one."""
    try:
        return build()
    except (OSError, JSONDecodeError) as error:
        warnings.warn(f"compiling without Triton's cache, which failed: {error!r}", stacklevel=1)
    with _knobs_lock, TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        return build()
