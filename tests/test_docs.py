"""Blocks marked `python` in the docs run, and links lead somewhere."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")])
EXAMPLES = [
    pytest.param(code, id=f"{page.relative_to(ROOT)}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_holds(code):
    assert "assert " in code
    exec(code, {})


@pytest.mark.parametrize("folder", sorted(ROOT.glob("packages/*")), ids=lambda folder: folder.name)
def test_a_readme_uses_only_public_names(folder):
    (module,) = (source.parent.name for source in folder.glob("src/*/__init__.py"))
    blocks = re.findall(r"```py(?:thon)?\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    code, used = "".join(blocks), set()
    aliases = module, *re.findall(rf"import {module} as (\w+)", code)
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(module):
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in aliases:
            used.add(f"{module}.{node.attr}")
    assert used and used <= {f"{module}.{name}" for name in import_module(module).__all__}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
