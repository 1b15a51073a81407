"""Checks that two commits hand a GPU the same kernels and launches, as after a refactor."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_SHOWN = 10  # differences of each kind


def checkout(commit: str | None, folder: Path) -> Path:
    """None is the working tree."""
    if commit is None:
        return Path(__file__).resolve().parents[1]
    folder.mkdir()
    archive = subprocess.run(["git", "archive", commit], check=True, stdout=subprocess.PIPE)
    subprocess.run(["tar", "-x", "-C", str(folder)], check=True, input=archive.stdout)
    return folder


def fingerprint(tree: Path, arch: str, sample: int | None) -> dict[str, dict[str, Any]]:
    command = [sys.executable, str(tree / "tools/fingerprint.py"), arch]
    command += [] if sample is None else [f"--sample={sample}"]
    sources = os.pathsep.join(map(str, tree.glob("packages/*/src")))
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": sources}))


def report(kind: str, old: dict[str, Any], new: dict[str, Any]) -> int:
    """Returns the number of differences."""
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    print(f"{kind}: {len(changed)} of {len(old | new)} differ")
    for name in changed[:_SHOWN]:
        before, after = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            field = next(key for key in before if before[key] != after[key])
            name, before, after = f"{name}, {field}", before[field], after[field]
        print(f"  {name}\n    old: {before}\n    new: {after}")
    return len(changed)


def main() -> None:
    parser = argparse.ArgumentParser(prog="nox -s compare --", description=__doc__)
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="another; by default the working tree")
    parser.add_argument(
        "--sample", type=int, help="compile so many kernels of each architecture, not all"
    )
    options = parser.parse_args()
    differences = 0
    with tempfile.TemporaryDirectory() as scratch:
        trees = [checkout(getattr(options, x), Path(scratch, x)) for x in ("old", "new")]
        for arch in ("sm_90a", "sm_100a"):
            old, new = (fingerprint(tree, arch, options.sample) for tree in trees)
            differences += sum(report(f"{arch} {kind}", old[kind], new[kind]) for kind in old)
    sys.exit(differences > 0)


if __name__ == "__main__":
    main()
