"""Development tasks. Name a package after `--` to work on it alone, with only its dependencies.

nox -s test -- cute-schedulers -k ragged
"""

import shutil
import sys
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "test"]

PACKAGES = sorted(path.parent.name for path in Path("packages").glob("*/pyproject.toml"))
#: Siblings that a package's tests need, and the package does not. torch-bindings has the reference.
TEST_SIBLINGS = {
    "cute-core": ("cute-schedulers",),
    "cute-fmha-prefill": ("torch-bindings",),
    "cute-mla-decode": ("torch-bindings",),
}
PARALLEL = "--numprocesses=auto", "--maxprocesses=8"
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
OLDEST_TRANSFORMERS = "transformers==5.17.*"  # `newest` and `sweep` have the latest
#: The engines are installed without their dependencies, which have a PyTorch of their own and
#: gigabytes of kernels. The file has what their Python needs in the tests.
ENGINES = "vllm==0.35.0", "sglang==1.0.1"
ENGINE_NEEDS = "--requirement=tests/engine-requirements.txt"
ENGINE_TESTS = "tests/vllm_plugin", "tests/sglang_plugin"  # each takes over its process
#: An installation each. FlashInfer comes with only what its attention kernels need.
PEERS = (
    ("--prerelease=allow", "flash-attn-4==4.0.0b43"),
    ("--no-deps", "flashinfer-python==0.7.8"),
    ("click", "einops", "ninja", "nvidia-ml-py", "portalocker", "requests", "tabulate", "tqdm"),
    ("--no-deps", "nvidia-cudnn-frontend==1.35.1"),
)


def chosen(session: nox.Session) -> tuple[str | None, list[str]]:
    """The package that the first argument names, if it does, and the other arguments."""
    if session.posargs and session.posargs[0] in PACKAGES:
        return session.posargs[0], session.posargs[1:]
    return None, list(session.posargs)


def install(
    session: nox.Session,
    package: str | None,
    *groups: str,
    siblings: tuple[str, ...] = (),
    exact: bool = True,
    bytecode: bool = True,
    pins: tuple[str, ...] = (),
) -> None:
    """With `exact`, what an earlier run installed for another package is removed.

    Compiling all the `bytecode` pays only if several processes will import it.
    """
    names = [package, *siblings] if package else PACKAGES
    folders = [f"--editable=packages/{name}" for name in names]
    options = [f"--group={group}" for group in groups] + (["--exact"] if exact else [])
    options += [] if bytecode else ["--no-compile-bytecode"]  # which the variable would contradict
    session.install("--quiet", *options, *folders, *pins, env={"UV_COMPILE_BYTECODE": None})


@nox.session
def test(session: nox.Session) -> None:
    """Run the tests on the GPU if there is one; `-- --full` adds the whole kernel matrix."""
    package, arguments = chosen(session)
    install(session, package, "test", siblings=TEST_SIBLINGS.get(package or "", ()))
    folders = [f"packages/{package}"] if package else []
    elsewhere = [f"--ignore={x}" for x in ("tests/calibration", "tests/models", *ENGINE_TESTS)]
    session.run("pytest", *PARALLEL, *elsewhere, *folders, *arguments, env=ONE_THREAD)


@nox.session
def models(session: nox.Session) -> None:
    """Test the transformers integration; `-- --full` adds models on simulated kernels."""
    install(session, None, "test", "models", bytecode=False, pins=(OLDEST_TRANSFORMERS,))
    session.run(
        "pytest",
        "tests/models",
        "--deselect=tests/models/test_sweep.py::test_every_other_model",
        *session.posargs,
        env=ONE_THREAD,
    )


def test_engines(session: nox.Session, *releases: str, env: dict[str, str]) -> None:
    """A first argument of `vllm` or `sglang` leaves out the other."""
    session.install("--quiet", "--no-deps", "--only-binary=:all:", *releases)
    folders, arguments = list(ENGINE_TESTS), list(session.posargs)
    if arguments and (folder := f"tests/{arguments[0]}_plugin") in folders:
        folders, arguments = [folder], arguments[1:]
    keeps_bytecode = {"PYTHONDONTWRITEBYTECODE": None}  # several processes import each engine
    for folder in folders:
        session.run("pytest", folder, *arguments, env=ONE_THREAD | keeps_bytecode | env)


@nox.session
def engines(session: nox.Session) -> None:
    """Test the plug-ins in the real vLLM and SGLang: `-- [vllm|sglang] [--full]`."""
    pins = OLDEST_TRANSFORMERS, ENGINE_NEEDS
    install(session, None, "test", "models", exact=False, bytecode=False, pins=pins)
    test_engines(session, *ENGINES, env={})


@nox.session
@nox.parametrize(
    "release",
    [OLDEST_TRANSFORMERS, "--upgrade-package=transformers"],
    ids=["oldest", "newest"],
)
def sweep(session: nox.Session, release: str) -> None:
    """Hold every model type of transformers to eager attention; `-- --lf` reruns the failures."""
    install(session, None, "test", "models", pins=(release, "scipy"))  # some models import SciPy
    failures = f"--override-ini=cache_dir={session.virtualenv.location}/pytest"
    options = *PARALLEL, "--full", failures, *session.posargs
    session.run("pytest", "tests/models/test_sweep.py", *options, env=ONE_THREAD)


@nox.session
def installs(session: nox.Session) -> None:
    """Install and vendor each package in clean environments, and run its README's example."""
    session.install("--quiet", "--group=test")
    session.run("pytest", "--noconftest", "tests/installs/check_installs.py", *session.posargs)


@nox.session
def newest(session: nox.Session) -> None:
    """Run the tests on the newest DSL, PyTorch, Triton, transformers and engines."""
    folders = [f"--editable=packages/{name}" for name in PACKAGES]
    groups = "--group=test", "--group=models", ENGINE_NEEDS
    session.install("--quiet", "--no-config", "--upgrade", *groups, *folders)  # without the pins
    session.run("cute-attention", "info")
    elsewhere = [f"--ignore={x}" for x in ("tests/calibration", *ENGINE_TESTS)]
    if session.posargs[:1] not in (["vllm"], ["sglang"]):
        session.run("pytest", *PARALLEL, *elsewhere, *session.posargs, env=ONE_THREAD)
    if session.posargs[:1] in ([], ["vllm"], ["sglang"]):
        test_engines(session, "--upgrade", "vllm", "sglang", env={"CUTE_ANY_ENGINE_VERSION": "1"})


@nox.session
def calibrate(session: nox.Session) -> None:
    """Run third-party kernels, whole and broken, in the simulator; check our calls of them."""
    install(session, None, "test", exact=False)
    for peer in PEERS:
        session.install("--quiet", *peer)
    options = "--numprocesses=2", "--dist=loadfile", "-rP", *session.posargs
    session.run("pytest", "tests/calibration", *options, env={"OPENBLAS_NUM_THREADS": "1"})


@nox.session
def bounds(session: nox.Session) -> None:
    """Print lower bounds on our kernels' and the peers' time: `-- [PREFIX] [--ours] [--record]`."""
    install(session, None, "test", exact=False)
    for peer in PEERS:
        session.install("--quiet", *peer)
    paths = {"PYTHONPATH": "tests:tests/calibration"}
    session.run("python", "-u", "-m", "bounds", *session.posargs, env=ONE_THREAD | paths)


@nox.session
def compare(session: nox.Session) -> None:
    """Check that a refactor changed no PTX, launch or op schema: `-- OLD [NEW] [--sample N]`."""
    install(session, None)
    session.run("python", "tools/compare_commits.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and which package imports which."""
    install(session, None, "lint", "bench", "dev", bytecode=False)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session(venv_backend="none")
def formats(session: nox.Session) -> None:
    """Copy the table of cache formats into the Triton package, which stands alone."""
    shutil.copyfile(
        "packages/cute-mla-decode/src/cute_mla_decode/cache_formats.py",
        "packages/triton-paged-metadata/src/triton_paged_metadata/_cache_formats.py",
    )


@nox.session(venv_backend="none")
def build(session: nox.Session) -> None:
    """Build wheels and source archives into dist/."""
    package, arguments = chosen(session)
    session.run("uv", "build", f"--package={package}" if package else "--all-packages", *arguments)


@nox.session(venv_backend="none")
def vendor(session: nox.Session) -> None:
    """Copy a package into your project: `-- cute-schedulers --into DIR --as myproject._vendor`."""
    script = str(Path("tools/vendor.py").resolve())
    with session.chdir(session.invoked_from):
        session.run(sys.executable, script, *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Time the library beside its peers; or `-- PACKAGE [SCRIPT]`, a package's own benchmarks."""
    package, arguments = chosen(session)
    groups = ["bench", "models"] if package == "torch-bindings" else ["bench"]
    install(session, package, *groups, exact=False)  # peers that were installed by hand stay
    if package is None:
        session.run("python", "-m", "benchmarks", *arguments)
        return
    scripts = {x.stem: x for x in sorted(Path("packages", package, "benchmarks").glob("*.py"))}
    if arguments and arguments[0] in scripts:
        scripts, arguments = {"": scripts[arguments[0]]}, arguments[1:]
    for script in scripts.values():
        session.run("python", str(script), *arguments, env={"PYTHONPATH": ".:tests"})


@nox.session
def first_contact(session: nox.Session) -> None:
    """Check, time and tune the kernels on this GPU in ten minutes, and write one report."""
    install(session, None, exact=False)
    for peer in PEERS:  # the report names any that is missing
        session.install("--quiet", *peer, success_codes=(0, 1, 2))
    session.run("python", "-m", "benchmarks.first_contact", *session.posargs)
