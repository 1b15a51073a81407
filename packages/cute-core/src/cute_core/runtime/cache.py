"""The kernel cache. A hit loads a shared library and never imports the DSL.

An entry is one file: the library, then its compressed PTX, the PTX's length, and a SHA-256 of the
key and all that. It appears by an atomic rename, and one that fails its checksum is rebuilt.
"""

import ctypes
import fcntl
import hashlib
import os
import platform
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata, util
from pathlib import Path
from typing import Any

from ..errors import CompileError
from . import sources
from .forks import fork_safe_lock
from .spec import Spec
from .toolchain import find_linker

_SUFFIX = ".kernel"
_LENGTH_BYTES, _DIGEST_BYTES = 4, 32
_building, _loading = fork_safe_lock(), fork_safe_lock()
_loaded: dict[Spec, tuple[Callable[..., Any], Any]] = {}  # a function, and its module to keep


def folder() -> Path:
    """Where kernels are kept: $CUTE_KERNEL_CACHE, or `cute-kernels` in the user's cache."""
    if chosen := os.environ.get("CUTE_KERNEL_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cute-kernels")


def entries() -> list[Path]:
    return sorted(folder().glob(f"*{_SUFFIX}"))


def clear() -> int:
    """Delete the cache's own files, and no others. Returns how many kernels there were."""
    count = len(entries())
    for pattern in ("", ".lock", ".part"):
        for file in folder().glob(f"*{_SUFFIX}{pattern}"):
            file.unlink(missing_ok=True)
    return count


def require_writable() -> None:
    with suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
    if not (folder().is_dir() and os.access(folder(), os.W_OK)):
        raise CompileError(f"cannot write to the kernel cache {folder()}; set CUTE_KERNEL_CACHE")


def _installed_dsl_version() -> str:
    try:
        return metadata.version("nvidia-cutlass-dsl-libs-cu13")
    except metadata.PackageNotFoundError:
        raise CompileError(
            "CuTe DSL's CUDA 13 libraries are missing: install 'nvidia-cutlass-dsl[cu13]'"
        ) from None


@cache
def dsl_version() -> str:
    return _installed_dsl_version()


with suppress(CompileError):  # the version at import, like the sources' text
    dsl_version()


def require_unchanged(spec: Spec) -> None:
    """Else a kernel that was built now would be stored under another version's key."""
    sources.require_unchanged(spec.source_digests())
    if _installed_dsl_version() != dsl_version():
        raise sources.changed("CuTe DSL")


def path(spec: Spec) -> Path:
    digest = hashlib.sha256(f"{spec!r} {dsl_version()} {platform.machine()}".encode())
    for _, source_digest in spec.source_digests():
        digest.update(source_digest)
    return folder() / f"{type(spec).__name__}-{spec.arch}-{digest.hexdigest()[:32]}{_SUFFIX}"


def _checksum(entry: Path, content: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + content).digest()


def _read(entry: Path) -> bytes | None:
    try:
        data = entry.read_bytes()
    except OSError:
        return None
    content, digest = data[:-_DIGEST_BYTES], data[-_DIGEST_BYTES:]
    return content if digest == _checksum(entry, content) else None


def contains(spec: Spec) -> bool:
    return _read(path(spec)) is not None


@contextmanager
def _locked(entry: Path) -> Iterator[None]:
    """Lets one process build while the others wait. Without a lock they all build, harmlessly."""
    descriptor = None
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(f"{entry}.lock", os.O_CREAT | os.O_RDWR, 0o666)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        if descriptor is not None:
            with suppress(OSError):  # closing would not unlock it if a child had a copy
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _store(entry: Path, content: bytes) -> None:
    part = entry.with_name(f"{os.urandom(8).hex()}{_SUFFIX}.part")
    try:
        part.write_bytes(content + _checksum(entry, content))
        part.replace(entry)
    except OSError as error:
        with suppress(OSError):
            part.unlink()
        warnings.warn(
            f"cannot write to the kernel cache {entry.parent} ({error.strerror}), so every process "
            "will compile again; set CUTE_KERNEL_CACHE to a writable folder",
            stacklevel=2,
        )


def _may_compile() -> bool:
    policy = os.environ.get("CUTE_KERNEL_COMPILE") or "auto"
    if policy not in ("auto", "never"):
        raise ValueError(f"CUTE_KERNEL_COMPILE must be 'auto' or 'never', got {policy!r}")
    return policy == "auto"


def fetch(spec: Spec, *, always_compile_misses: bool = False) -> bytes:
    """The content of the spec's entry, built first if it is missing or damaged."""
    entry = path(spec)
    if content := _read(entry):
        return content
    if not (always_compile_misses or _may_compile()):
        raise CompileError(
            f"{spec} is not in the kernel cache {entry.parent}, and CUTE_KERNEL_COMPILE=never. "
            "Add it with `cute-attention precompile`."
        )
    find_linker()  # fail now, not after the DSL has loaded and compiled
    with _building, _locked(entry):
        if content := _read(entry):
            return content
        require_unchanged(spec)
        try:
            from .compiler import build

            built = build(spec)
        finally:  # this explains a failure too
            require_unchanged(spec)
        text = zlib.compress(built.ptx)
        content = built.library + text + len(text).to_bytes(_LENGTH_BYTES, "little")
        _store(entry, content)
        return content


def ptx(spec: Spec) -> str:
    content = fetch(spec)
    length = int.from_bytes(content[-_LENGTH_BYTES:], "little")
    return zlib.decompress(content[-_LENGTH_BYTES - length : -_LENGTH_BYTES]).decode()


@cache
def _runtime() -> ctypes.CDLL:
    """The DSL's run-time library, whose symbols a compiled kernel expects to find."""
    package = util.find_spec("nvidia_cutlass_dsl")
    for root in (package and package.submodule_search_locations) or ():
        if (library := Path(root, "cu13/lib/libcute_dsl_runtime.so")).exists():
            return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    raise CompileError("libcute_dsl_runtime.so is missing: install 'nvidia-cutlass-dsl[cu13]'")


def load(spec: Spec) -> Callable[..., Any]:
    """The spec's compiled host function."""
    if spec not in _loaded:
        import tvm_ffi

        content = fetch(spec)
        with _loading:
            if spec not in _loaded:
                _runtime()
                # Loading the verified bytes, not the file, is safe against anything that happens
                # to the folder. The descriptor stays open: the loader knows libraries by path.
                descriptor = os.memfd_create(type(spec).__name__)
                with open(descriptor, "wb", closefd=False) as memory:
                    memory.write(content)
                load_library = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")
                module = load_library(f"/proc/self/fd/{descriptor}", "so")
                _loaded[spec] = module.kernel, module
    return _loaded[spec][0]
