"""Each package, installed or vendored, in a clean environment outside the checkout.

This takes uv and a package index, so only `nox -s installs` collects it.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tools import vendor

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PACKAGES = vendor.workspace()
MODULES = {package.source.name for package in PACKAGES.values()}
SETTINGS = vendor.tomllib.loads((ROOT / "pyproject.toml").read_text())
PINS = SETTINGS["tool"]["uv"]["constraint-dependencies"]
PARENT = "myproject._vendor"


class Place:
    """A folder with one environment at a time. As its path stays, so does compiled bytecode."""

    def __init__(self, folder):
        self.folder, self.python = folder, folder / "env/bin/python"
        self.pins = folder / "pins.txt"
        self.pins.write_text("\n".join(PINS))
        unwanted = "PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "UV_PYTHON"  # nox sets the last
        self.variables = {name: x for name, x in os.environ.items() if name not in unwanted}
        self.variables["VIRTUAL_ENV"] = str(folder / "env")
        self.variables["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
        self.variables.setdefault("CUTE_KERNEL_CACHE", str(folder / "kernels"))

    def run(self, *command, **variables):
        settings = {"cwd": self.folder, "env": self.variables | variables, "text": True}
        done = subprocess.run(list(map(str, command)), capture_output=True, **settings)
        assert done.returncode == 0, f"{command}:\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def renew(self, *requirements):
        self.run("uv", "venv", "--clear", "--python", sys.executable, "env")
        self.add(*requirements)

    def add(self, *requirements):
        """The pins only keep this from downloading a second PyTorch."""
        self.run("uv", "pip", "install", "--constraint", self.pins, *requirements)

    def installed(self):
        """Each distribution's version, and the URL that it came from, unless that is an index."""
        found = {}
        for info in self.folder.glob("env/lib/*/site-packages/*.dist-info"):
            (name, version), origin = info.stem.split("-"), info / "direct_url.json"
            url = json.loads(origin.read_text())["url"] if origin.exists() else None
            found[name.replace("_", "-")] = version, url
        return found

    def script(self, code):
        (self.folder / "script.py").write_text(code)
        return self.folder / "script.py"


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    return Place(tmp_path_factory.mktemp("installs"))


@pytest.fixture(scope="module")
def repository(place):
    """The working tree, committed. Its HEAD is detached, as in most clones that CI makes."""
    folder = place.folder / "repository"
    shutil.copytree(ROOT / "packages", folder / "packages", ignore=shutil.ignore_patterns("__p*"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    author = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Packages"]):
        place.run("git", "-C", folder, *command)
    place.run("git", "-C", folder, "checkout", "--detach")
    return folder


@pytest.fixture(scope="module")
def dist(place, repository):
    place.run("uv", "build", "--directory", repository, "--all-packages")
    return repository / "dist"


def git_url(repository, name):
    return f"{name} @ git+{repository.as_uri()}#subdirectory=packages/{name}"


def files_for(dist, name, suffix):
    return [next(dist.glob(f"{x.replace('-', '_')}-*{suffix}")) for x in vendor.needs(name)[0]]


def readme_example(name):
    text = (ROOT / "packages" / name / "README.md").read_text()
    code = re.search(r"```py(?:thon)?\n(.*?)```", text, re.DOTALL)[1]
    assert "assert " in code
    return code


def run_example(place, code):
    if "import cupy" in code:
        place.add("numpy")  # as CuPy would
        simulator = str(ROOT / "tests")
        place.run(place.python, HERE / "simulated.py", place.script(code), PYTHONPATH=simulator)
    else:
        place.run(place.python, place.script(code))


def assert_only_what_it_needs(place, name, origin):
    found = place.installed()
    assert set(found) & set(PACKAGES) == set(vendor.needs(name)[0])
    assert all(found[x][1].startswith(origin.as_uri()) for x in vendor.needs(name)[0])
    assert not (name.startswith("cute-") and {"torch", "triton"} & set(found))
    assert name != "triton-paged-metadata" or "nvidia-cutlass-dsl" not in found


def test_every_package_builds(dist):
    assert len(list(dist.glob("*.whl"))) == len(list(dist.glob("*.tar.gz"))) == len(PACKAGES)


@pytest.mark.parametrize("source", ["wheels", "git"])
@pytest.mark.parametrize("name", PACKAGES)
def test_installs_alone_and_runs_its_example(place, repository, dist, name, source):
    place.renew(
        *files_for(dist, name, ".whl") if source == "wheels" else [git_url(repository, name)]
    )
    assert_only_what_it_needs(place, name, repository)
    run_example(place, readme_example(name))
    assert place.installed()[name][0] == PACKAGES[name].version
    (site,) = place.folder.glob("env/lib/*/site-packages")
    assert (site / PACKAGES[name].source.name / "py.typed").exists()
    assert list(site.glob(f"{name.replace('-', '_')}-*.dist-info/licenses/LICENSE"))


def test_the_readmes_command_finds_the_siblings_in_a_clone(place, repository):
    command = re.search(r"`(uv pip install .*?)`", (ROOT / "README.md").read_text())[1]
    place.renew(*PINS)
    place.run(*command.split(), "--directory", repository)
    assert_only_what_it_needs(place, "torch-bindings", repository)


def test_no_documented_command_asks_an_index_for_our_names():
    pages = *ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")
    text = "\n".join(page.read_text() for page in pages).replace("\\\n", " ")
    commands = re.findall(r"(?:pip install|uv add) ([^`\n]*)", text)
    words = [word for command in commands for word in shlex.split(command, comments=True)]
    names = {re.split(r"[^\w-]", x)[0].replace("_", "-") for x in words if "@" not in x}
    assert commands and not names & {*PACKAGES, "cute-attention"}


def test_compiling_needs_nothing_more_and_the_cupy_example_runs(place, dist):
    place.renew(*files_for(dist, "cute-fmha-prefill", ".whl"))
    code = """
import cute_core, cute_fmha_prefill
specs = cute_fmha_prefill.kernel_specs("sm_90a", dtype="float16", head_dim=64)
assert cute_core.precompile(specs[:1]) == 1
"""
    place.run(place.python, place.script(code), CUTE_KERNEL_CACHE=str(place.folder / "empty"))
    run_example(place, (ROOT / "packages/cute-fmha-prefill/examples/with_cupy.py").read_text())


@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_installing_changes_nothing_that_an_engine_pins(place, repository, dist, installer):
    """Without the pins as constraints: uv takes the source archives, and pip each one's URL."""
    assert {"nvidia-cutlass-dsl==4.8.0", "apache-tvm-ffi==0.1.11"} <= set(PINS)
    if installer == "uv":
        place.renew(*PINS)
        before = place.installed()
        place.run("uv", "pip", "install", *files_for(dist, "torch-bindings", ".tar.gz"))
    else:
        place.renew(*PINS, *vendor.needs("torch-bindings")[1], "pip", "hatchling")
        before = place.installed()
        urls = (git_url(repository, name) for name in vendor.needs("torch-bindings")[0])
        place.run(place.python, "-m", "pip", "install", "--no-index", "--no-build-isolation", *urls)
    assert before.items() <= place.installed().items()
    assert_only_what_it_needs(place, "torch-bindings", repository)
    assert "4.8.0" in place.run(place.python.with_name("cute-attention"), "info")


def vendored(place, name):
    """An import root with the copy, and an environment with only what the copy asks for."""
    root = place.folder / f"with-{name}"
    command = sys.executable, ROOT / "tools/vendor.py", name, "--into", root, "--as", PARENT
    place.renew(*place.run(*command).partition("dependencies:")[2].split())
    assert not set(place.installed()) & set(PACKAGES)
    return root


def test_a_vendored_scheduler_runs_a_kernel(place):
    root = vendored(place, "cute-schedulers")
    licences = sorted(x.parent.name for x in root.glob("myproject/_vendor/*/LICENSE"))
    assert licences == ["cute_core", "cute_schedulers"]
    place.add("numpy")  # for the simulator
    tests = ROOT / "tests"
    for file in (*tests.glob("ptxsim/**/*.py"), tests / "support/target.py"):
        (copy := root / file.relative_to(tests)).parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(vendor.rewrite(file.read_text(), MODULES, PARENT))
    code = vendor.rewrite((HERE / "vendored_kernel.py").read_text(), MODULES, PARENT)
    cache = place.folder / "vendored-kernels"
    place.run(place.python, place.script(code), PYTHONPATH=str(root), CUTE_KERNEL_CACHE=str(cache))
    assert len(list(cache.glob("*.kernel"))) == 1


def test_vendored_bindings_work_alone_and_beside_the_originals(place):
    root = vendored(place, "torch-bindings")
    example = readme_example("torch-bindings")
    through_op = """
x = torch.empty(1, 4, 2, 64, dtype=torch.bfloat16, device="meta")
assert attention(x, x, x).shape == x.shape
"""
    everything = f"""
import importlib, pkgutil, {PARENT} as copies
for found in pkgutil.walk_packages(copies.__path__, "{PARENT}."):
    if found.name.startswith("{PARENT}.cute_attention.") and ".integrations." not in found.name:
        found.name.endswith("__main__") or importlib.import_module(found.name)
assert not hasattr(torch.ops.cute_attention, "attention")
import sys; sys.path += {[str(x.source.parent) for x in PACKAGES.values()]}
"""
    code = vendor.rewrite(example + through_op, MODULES, PARENT) + everything + example + through_op
    place.run(place.python, place.script(code), PYTHONPATH=str(root))
