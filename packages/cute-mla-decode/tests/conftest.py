import pytest

from support.overrides import forbid_narrow_tiles


@pytest.fixture(autouse=True)
def tiles_by_rows(request, monkeypatch):
    """These tests choose a kernel by their heads, but on a GPU nearly all are small calls."""
    if request.path.name != "test_mla_narrow_tiles.py":
        forbid_narrow_tiles(monkeypatch)
