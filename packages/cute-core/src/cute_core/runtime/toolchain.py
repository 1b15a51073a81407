"""What building a kernel needs from the machine, besides the DSL."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from ..errors import CompileError

_ROOM_NEEDED = 16 << 20


def find_linker() -> list[str]:
    """The C compiler's command line: $CC, or the first usual name on PATH."""
    chosen = shlex.split(os.environ.get("CC", ""))
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    raise CompileError(
        f"building a kernel needs a C compiler to link it, and {chosen[0] if chosen else 'cc'} "
        "was not found. Install gcc or set CC; or fill the cache on another machine with "
        "`cute-attention precompile` and point CUTE_KERNEL_CACHE at a copy."
    )


def scratch_parent() -> str | None:
    """Memory stands in for the temporary folder when the disk is full or read-only."""
    try:
        if shutil.disk_usage(tempfile.gettempdir()).free > _ROOM_NEEDED:
            return None
    except OSError:
        pass
    return "/dev/shm"


def link(source: Path, library: Path) -> None:
    command = [*find_linker(), "-shared", str(source), "-o", str(library)]
    environment = os.environ | {"TMPDIR": str(library.parent)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise CompileError(f"{shlex.join(command)} failed:\n{done.stderr}")
