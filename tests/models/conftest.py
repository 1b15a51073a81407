"""These tests need transformers: `nox -s models`."""

from importlib import util

collect_ignore_glob = [] if util.find_spec("transformers") else ["*.py"]
