"""The cache under upgrades and forks. Each scenario is a process with its own copy of the files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

import cute_core
import cute_schedulers
from support import fill

PRELUDE = """
import os, pathlib, sys, threading, time
import pytest
from cute_core import CompileError, precompile
from cute_core.runtime import cache
from fill import Fill

def upgrade(name):
    with open(name, "a") as file:
        file.write("# a newer version")

def refused():
    return pytest.raises(CompileError, match="has changed since this process imported it")
"""
#: What a build returns does not matter here, and without the DSL it is quick.
QUICK_BUILD = """
from types import SimpleNamespace

during_build = lambda: None

def build(spec):
    during_build()
    return SimpleNamespace(library=b"library", ptx=b"ptx")

sys.modules["cute_core.runtime.compiler"] = SimpleNamespace(build=build)
"""


@pytest.fixture
def run(tmp_path):
    for package in (cute_core, cute_schedulers):
        shutil.copytree(Path(package.__file__).parent, tmp_path / package.__name__)
    shutil.copy(fill.__file__, tmp_path)
    variables = {"CUTE_KERNEL_CACHE": str(tmp_path / "cache"), "CUTE_KERNEL_COMPILE": "auto"}

    def run(script, build=QUICK_BUILD):
        command = [sys.executable, "-B", "-c", PRELUDE + build + dedent(script)]
        subprocess.run(command, cwd=tmp_path, env=os.environ | variables, check=True, timeout=120)

    return run


@pytest.mark.parametrize("file", ["fill.py", "cute_core/ptx.py"])
def test_an_upgraded_process_keeps_its_kernels_and_stores_no_more(run, file):
    run("cache.fetch(Fill('sm_90a', 1))")
    run(f"""
        upgrade({file!r})
        assert cache.ptx(Fill("sm_90a", 1)) == "ptx"
        with refused():
            cache.fetch(Fill("sm_90a", 2))
        with refused():
            precompile([Fill("sm_90a", 2)])
        assert len(cache.entries()) == 1
    """)
    run("assert not cache.contains(Fill('sm_90a', 1)) and cache.fetch(Fill('sm_90a', 2))")


def test_an_upgrade_during_a_compile_stores_nothing_even_if_it_is_undone(run):
    run("""
        text, during_build = pathlib.Path("fill.py").read_text(), lambda: upgrade("fill.py")
        with refused():
            cache.fetch(Fill("sm_90a"))
        pathlib.Path("fill.py").write_text(text)
        during_build = lambda: None
        with refused():
            cache.fetch(Fill("sm_90a"))
        assert not cache.entries()
    """)


def test_an_upgrade_of_the_schedulers_before_a_kernel_is_imported(run):
    run("""
        import cute_schedulers
        upgrade("cute_schedulers/orders.py")
        class Scheduled(Fill):
            sources = classmethod(lambda _: (pathlib.Path(cute_schedulers.__file__).parent,))
        with refused():
            cache.fetch(Scheduled("sm_90a"))
    """)


def test_an_upgrade_of_the_dsl(run):
    run("""
        cache.metadata.version = lambda name: "99"
        with refused():
            cache.fetch(Fill("sm_90a"))
    """)


def test_a_reloaded_kernel_has_a_new_key(run):
    run("""
        import fill, importlib
        old = cache.path(Fill("sm_90a"))
        upgrade("fill.py")
        new = importlib.reload(fill).Fill("sm_90a")
        assert cache.fetch(new) and cache.path(new) != old == cache.path(Fill("sm_90a"))
    """)


def test_a_child_forked_during_a_compile_can_compile(run):
    run("""
        import signal
        started = threading.Event()
        during_build = lambda: (started.set(), time.sleep(0.3))
        threading.Thread(target=cache.fetch, args=[Fill("sm_90a", 1)]).start()
        started.wait()
        if not os.fork():
            signal.alarm(30)
            finished = cache.contains(Fill("sm_90a", 1))
            os._exit(0 if finished and cache.fetch(Fill("sm_90a", 2)) else 1)
        assert os.wait()[1] == 0
    """)


def test_a_living_child_holds_no_lock(run):
    run("""
        import fcntl
        reader, writer = os.pipe()
        def during_build():
            if not os.fork():
                os.close(writer), os.read(reader, 1), os._exit(0)  # it lives as long as its parent
        cache.fetch(Fill("sm_90a"))
        with open(f"{cache.path(Fill('sm_90a'))}.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    """)


def test_precompile_leaves_the_dsl_and_the_driver_to_others_and_survives_a_fork(run):
    script = """
        from cute_core.runtime import gpus, precompiling
        reader, writer = os.pipe()
        def fork(done, *_):
            if done and not os.fork():
                os.close(writer), os.read(reader, 1), os._exit(0)
        precompiling._show = fork
        arch = (gpus.architectures_present() or ["sm_90a"])[0]
        assert precompile([Fill(arch)], jobs=1) == 1
        assert "cutlass" not in sys.modules and gpus._driver.cache_info().misses == 0
        found = {gpus.get_device(i).arch for i in range(gpus.device_count())}
        assert set(gpus.architectures_present()) == found
    """
    run(script, build="")
