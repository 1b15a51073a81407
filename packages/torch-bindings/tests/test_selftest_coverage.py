"""A new kind of kernel fails here until `selftest --quick` runs it."""

import pkgutil
from dataclasses import fields, is_dataclass
from functools import cache
from importlib import import_module
from inspect import isabstract
from types import SimpleNamespace

import pytest
import torch
from triton.runtime.jit import JITFunction

import cute_core
import cute_fmha_prefill
import cute_mla_decode
import triton_paged_metadata
from cute_attention._cli import selftest_attention, selftest_indexer
from cute_attention._cli.selftest import cases
from cute_core.operation import forget_plans
from cute_core.runtime.architectures import ARCHITECTURES, FIRST_OF_FAMILY
from cute_core.runtime.gpus import Device
from cute_core.runtime.hook import hooked
from cute_core.runtime.spec import Spec
from cute_mla_decode import cache_formats
from triton_paged_metadata import _launch
from triton_paged_metadata._precompile import capability_of


def everything_in(package):
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    return [x for module in found for x in vars(import_module(module.name)).values()]


@cache
def static_classes():
    """Specs and configs are dataclasses. Those that are only bases are abstract or private."""
    packages = cute_core, cute_fmha_prefill, cute_mla_decode
    found = (x for package in packages for x in everything_in(package) if isinstance(x, type))
    return {x for x in found if is_dataclass(x) and not (isabstract(x) or x.__name__[0] == "_")}


def quick_specs(arch):
    return {spec for case in cases(arch, quick=True) for spec in case.specs(arch)}


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_class_of_kernel_has_a_case(arch):
    own = f".{ARCHITECTURES[arch].family}."
    kernels = {x for x in static_classes() if issubclass(x, Spec)}
    configs = {x for x in static_classes() if own in x.__module__ and hasattr(x, "warp_layout")}
    assert len(kernels) >= 9 and len(configs) >= 3, "the search has lost some"
    specs = quick_specs(arch)
    assert kernels <= set(map(type, specs))
    assert configs <= {type(getattr(spec, "config", None)) for spec in specs}
    formats = {x for x in vars(cache_formats).values() if type(x) is cache_formats.CacheFormat}
    assert formats <= {getattr(getattr(x, "config", x), "cache_format", None) for x in specs}


def forms(specs):
    """Each switch of a config selects other code, and so does a CTA pair."""
    return {
        (type(spec).__name__, field.name, value)
        for spec in specs
        for config in [getattr(spec, "config", spec)]
        for field in fields(config)
        if type(value := getattr(config, field.name)) is bool or field.name in ("ctas", "q_tiles")
    }


@pytest.mark.parametrize("arch", FIRST_OF_FAMILY.values())
def test_the_quick_cases_leave_out_no_form_of_a_kernel(arch):
    every = {spec for case in cases(arch, quick=False) for spec in case.specs(arch)}
    assert forms(quick_specs(arch)) == forms(every)


class Recorder:
    """A GPU that runs nothing."""

    def __init__(self, arch):
        self.device = Device(-1, "recorder", arch, 4, 50 << 20)
        self.specs, self._counter = set(), torch.zeros(1, dtype=torch.int32)
        self.counter = self._counter.data_ptr()

    def run(self, launch, addresses):
        self.specs.add(launch.spec)


def test_the_other_cases_run_the_kernels_that_they_name():
    """`test_selftest.py` has those of `attention`, whose kernels depend on their sizes."""
    elsewhere = selftest_attention.__name__, selftest_indexer.__name__
    for case in cases("sm_100a", quick=True):
        if type(case).__module__ not in elsewhere:
            forget_plans()
            with hooked(gpu := Recorder("sm_100a")):
                case.verdict("cpu", tokens=20)
            main, *_ = named = case.specs("sm_100a")  # so few keys may need no combine kernel
            assert main in gpu.specs and gpu.specs <= set(named), str(case)
    forget_plans()


def triton_kernels():
    """The JIT functions that no other one calls."""
    found = (x for x in everything_in(triton_paged_metadata) if isinstance(x, JITFunction))
    functions = {x for x in found if x.fn.__module__.startswith(triton_paged_metadata.__name__)}
    called = {id(x.fn.__globals__.get(name)) for x in functions for name in x.fn.__code__.co_names}
    return {x for x in functions if id(x) not in called}


def test_every_triton_kernel_has_a_case(monkeypatch):
    launched = set()
    for arch in (*FIRST_OF_FAMILY.values(), "sm_120a"):  # which has the plain paged logits
        gpu = _launch.Gpu(capability_of(arch), sms=2)
        stand_in = SimpleNamespace(gpu=gpu, run=lambda spec, *_: launched.add(spec.kernel))
        monkeypatch.setattr(_launch, "stand_in", stand_in)
        monkeypatch.setattr(_launch, "_plans", {})
        for case in selftest_indexer.cases(quick=True):
            case.verdict("cpu", tokens=300)
    assert launched == triton_kernels()
