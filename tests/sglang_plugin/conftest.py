"""These tests need SGLang, and a process of their own: `nox -s engines`."""

from importlib import util

import pytest

if util.find_spec("sglang"):
    from sglang_environment import set_up, start

    set_up()
    start()
else:
    collect_ignore_glob = ["*.py"]


@pytest.fixture
def log(caplog):
    from cute_attention.integrations.sglang import hooks

    hooks.info_once.cache_clear()
    hooks.warn_once.cache_clear()
    caplog.set_level("INFO", "sglang.cute_attention")
    return lambda: [x.message for x in caplog.records if x.name == "sglang.cute_attention"]
