"""Copy a package, and the siblings that it needs, into another project under another name."""

import argparse
import ast
import hashlib
import keyword
import re
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # nox brings it

PACKAGES = Path(__file__).resolve().parents[1] / "packages"
NOTE = "VENDORED.md"
#: Where the sources name PyTorch's ops. A process may hold several copies, and each needs its own.
_OP_NAMESPACE = re.compile(r'(torch\.ops\.|Library\(")cute_attention\b|\bcute_attention(?=::)')


class Package(NamedTuple):
    source: Path  # what is imported
    project: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Package":
        settings = tomllib.loads((folder / "pyproject.toml").read_text())
        (source,) = folder.glob("src/*/__init__.py")
        return cls(source.parent, settings["project"])


def workspace() -> dict[str, Package]:
    return {
        x.parent.name: Package.read(x.parent) for x in sorted(PACKAGES.glob("*/pyproject.toml"))
    }


def needs(name: str) -> tuple[list[str], list[str]]:
    """The package and all the siblings that it needs; and what those need from outside."""
    packages, ours, others = workspace(), [name], set()
    for one in ours:  # which grows
        for requirement in packages[one].project["dependencies"]:
            if (sibling := re.split(r"[^\w.-]", requirement)[0]) not in packages:
                others.add(requirement)
            elif sibling not in ours:
                ours.append(sibling)
    return ours, sorted(others)


def _new_opening(node: ast.Import | ast.ImportFrom, modules: set[str], parent: str) -> str | None:
    """For an import of one of `modules`, what must stand before its `import`."""
    if isinstance(node, ast.ImportFrom):
        is_ours = not node.level and (node.module or "").partition(".")[0] in modules
        return f"from {parent}.{node.module}" if is_ours else None
    if not any(alias.name.partition(".")[0] in modules for alias in node.names):
        return None
    if len(node.names) > 1 or "." in node.names[0].name:
        raise ValueError(f"cannot move `{ast.unparse(node)}`: write it as a `from` import")
    return f"from {parent}"


def rewrite(text: str, modules: set[str], parent: str) -> str:
    """The source as it must be once `modules` are inside `parent`. Lines keep their numbers."""
    lines = text.split("\n")
    for node in ast.walk(ast.parse(text)):
        if not isinstance(node, (ast.Import, ast.ImportFrom)):
            continue
        if opening := _new_opening(node, modules, parent):
            line, start = lines[node.lineno - 1], node.col_offset
            rest = re.sub(r"^from \S+ ", "", line[start:])
            lines[node.lineno - 1] = f"{line[:start]}{opening} {rest}"
    namespace = f"{parent.replace('.', '_')}_cute_attention"
    return _OP_NAMESPACE.sub(lambda found: (found[1] or "") + namespace, "\n".join(lines))


def _make_parent(into: Path, parts: list[str]) -> Path:
    """`into` is the import root, or already the folder of the package that `parts` name."""
    into = into.resolve()
    if list(into.parts[-len(parts) :]) == parts:
        into = into.parents[len(parts) - 1]
    for part in parts:
        if not (into := into / part).exists():
            into.mkdir(parents=True)
            (into / "__init__.py").touch()
    return into


def _digest(copy: Path) -> str:
    """Of a copy's files but its note. A checkout may have changed their line ends."""
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, copy.rglob("*"))):
        name = file.relative_to(copy)
        if name != Path(NOTE) and "__pycache__" not in name.parts:
            digest.update(f"{name}\0".encode() + file.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


def _copy(package: Package, target: Path, modules: set[str], parent: str) -> None:
    if target.exists():
        shutil.rmtree(target)
    shutil.copytree(package.source, target, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(package.source.parents[1] / "LICENSE", target)
    for file in target.rglob("*.py"):
        file.write_text(rewrite(file.read_text("utf-8"), modules, parent), "utf-8")
    (target / NOTE).write_text(
        f"A copy of {package.project['name']} {package.project['version']} under `{parent}`; "
        "see LICENSE.\nVendoring it again replaces this folder, if it still has this digest:\n"
        f"{_digest(target)}\n"
    )


def vendor(name: str, into: Path, parent: str) -> list[Path]:
    """Returns the copies' folders. Only an earlier copy without edits is ever replaced."""
    parts = parent.split(".")
    if not all(part.isidentifier() and not keyword.iskeyword(part) for part in parts):
        raise ValueError(f"--as must be a dotted name such as myproject._vendor, got {parent!r}")
    known, folder = workspace(), _make_parent(into, parts)
    copies = {folder / known[one].source.name: known[one] for one in needs(name)[0]}
    for target in copies:
        if target.exists() and not (target / NOTE).exists():
            raise ValueError(f"{target} exists, and has no {NOTE} to show that it is a copy")
        if target.exists() and _digest(target).encode() not in (target / NOTE).read_bytes():
            raise ValueError(
                f"{target} may have edits, as it does not match its {NOTE}: "
                "save any that you need, delete the folder, and run this again"
            )
    for target, package in copies.items():
        _copy(package, target, {x.name for x in copies}, parent)
    return list(copies)


def main() -> None:
    parser = argparse.ArgumentParser(prog="nox -s vendor --", description=__doc__)
    parser.add_argument("package", choices=list(workspace()))
    parser.add_argument("--into", type=Path, required=True, metavar="DIR", help="the import root")
    parser.add_argument(
        "--as", dest="parent", required=True, metavar="NAME", help="such as myproject._vendor"
    )
    options = parser.parse_args()
    try:
        copies = vendor(options.package, options.into, options.parent)
    except (ValueError, OSError) as error:
        parser.exit(1, f"vendor: {error}\n")
    for copy in copies:
        print(f"{options.parent}.{copy.name} is in {copy}")
    print("Add these to your dependencies:", *needs(options.package)[1], sep="\n  ")


if __name__ == "__main__":
    main()
