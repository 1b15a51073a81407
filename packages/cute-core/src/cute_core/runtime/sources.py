"""Digests of the source text that this process runs, which an upgrade may since have replaced."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from ..errors import CompileError

CORE = Path(__file__).parents[1]

_imported: dict[Path, bytes] = {}
_replaced: set[Path] = set()


def on_disk(root: Path) -> bytes:
    """Hashes text and relative names only, so that a copy elsewhere has the same digest."""
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, root.rglob("*.py"))) if root.is_dir() else [root]:
        digest.update(f"{file.relative_to(root)}\0".encode() + file.read_bytes())
    return digest.digest()


def as_imported(root: Path) -> bytes:
    """The digest of a file or folder when it was first asked for: so ask as it is imported."""
    return _imported.get(root) or _imported.setdefault(root, on_disk(root))


def require_unchanged(digests: Iterable[tuple[Path, bytes]]) -> None:
    """Compiling imports more modules and reads their text, so it would mix two versions.

    Once it may have, restoring the files does not help.
    """
    for root, digest in digests:
        if root in _replaced or not root.exists() or on_disk(root) != digest:
            _replaced.add(root)
            raise changed(str(root))


def changed(what: str) -> CompileError:
    return CompileError(
        f"{what} has changed since this process imported it, so it cannot compile another kernel: "
        "restart the process"
    )


as_imported(CORE)
