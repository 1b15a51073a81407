"""The vendoring tool. `nox -s installs` runs what it makes."""

import re

import pytest

from tools import vendor

MODULES = {package.source.name for package in vendor.workspace().values()}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("import cute_core", "from a.b import cute_core"),
        ("import cute_core as core  # why", "from a.b import cute_core as core  # why"),
        (
            "if x: from cute_core.runtime.spec import (\n A)",
            "if x: from a.b.cute_core.spec import (\n A)",
        ),
        ("from .cute_core import x; import cute_core_extras", None),
        ('"""from cute_core import x"""', None),
        ('torch.ops.cute_attention.f("cute_attention::f")', 'torch.ops.N.f("N::f")'),
    ],
)
def test_rewriting(line, expected):
    assert vendor.rewrite(line, MODULES, "a.b") == (expected or line).replace(
        "N", "a_b_cute_attention"
    )


def test_an_import_that_cannot_move_is_an_error():
    with pytest.raises(ValueError, match="cannot move"):
        vendor.rewrite("import cute_core.runtime.spec", MODULES, "a")


def test_no_copy_names_an_original(tmp_path):
    copies = vendor.vendor("torch-bindings", tmp_path, "a.b")
    assert {copy.name for copy in copies} == MODULES
    names = "|".join(MODULES)
    original = re.compile(rf"""^\s*(from|import) ({names})\b|["']({names})[.:"']""", re.MULTILINE)
    assert [file for file in tmp_path.rglob("*.py") if original.search(file.read_text())] == []


def test_only_an_earlier_copy_is_replaced(tmp_path):
    (copy,) = vendor.vendor("cute-core", tmp_path, "a.b")
    assert copy == tmp_path / "a/b/cute_core"
    (copy / "__pycache__").mkdir()
    (stale := copy / "__pycache__/stale.pyc").touch()
    (copy / "spec.py").write_bytes((copy / "spec.py").read_bytes().replace(b"\n", b"\r\n"))
    assert vendor.vendor("cute-core", tmp_path / "a/b", "a.b") == [copy]
    assert not stale.exists()
    (copy / vendor.NOTE).unlink()
    with pytest.raises(ValueError, match="exists"):
        vendor.vendor("cute-schedulers", tmp_path, "a.b")
    assert sorted(x.name for x in copy.parent.iterdir()) == ["__init__.py", "cute_core"]


@pytest.mark.parametrize("name", ["ragged.py", "mine.py"])
def test_edits_are_never_lost(tmp_path, name):
    edited = vendor.vendor("cute-schedulers", tmp_path, "a")[0] / name
    edited.write_text("# mine")
    with pytest.raises(ValueError, match="cute_schedulers may have edits"):
        vendor.vendor("cute-schedulers", tmp_path, "a")
    assert edited.read_text() == "# mine"


@pytest.mark.parametrize("parent", ["", "my-project", "a..b", "a/b", "class"])
def test_a_name_that_cannot_be_imported(tmp_path, parent):
    with pytest.raises(ValueError, match="dotted name"):
        vendor.vendor("cute-core", tmp_path, parent)
