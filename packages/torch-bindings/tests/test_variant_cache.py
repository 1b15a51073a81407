"""Hooks are traced again only when something that they read has changed, and then always."""

import cProfile
import gc
import math
import os
import sys
import threading
import weakref
from collections import namedtuple
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.nn import functional

from cute_attention import Alibi, SoftCap, Variant, where
from cute_core.attention.variants import trace_cache
from cute_core.attention.variants.binding import bind
from cute_core.attention.variants.tracing import trace
from support.variants import Everything

FACTOR = 1.0
THIS = sys.modules[__name__]


@pytest.fixture(autouse=True)
def traces(monkeypatch):
    """It is called whenever no program was found."""
    monkeypatch.setattr(
        trace_cache, "_trace_and_keep", spy := Mock(wraps=trace_cache._trace_and_keep)
    )
    monkeypatch.setattr(trace_cache, "_cache", {})
    monkeypatch.setattr(THIS, "FACTOR", 1.0)
    return spy


class Times(Variant):
    def __init__(self, factor):
        self.factor = factor

    def score(self, score, at):
        return score * self.factor()


def program(variant):
    """As cached, which must be what a new trace gives."""
    cached = bind(variant, 2)[0].program
    assert cached == bind(variant, 2, tracer=trace)[0].program
    return cached


def attribute(holder, read=lambda x: x.value):
    holder.value = 1.0
    return Times(lambda: read(holder)), partial(setattr, holder, "value")


def item(holder, key):
    return Times(lambda: holder[key]), partial(holder.__setitem__, key)


def closure():
    held = 1.0

    def change(value):
        nonlocal held
        held = value

    return Times(lambda: held), change


def default():
    variant = Times(lambda value=1.0: value)
    return variant, lambda value: setattr(variant.factor, "__defaults__", (value,))


def hidden_class_attribute(by_instance):
    class Base:
        value = 1.0

    class Derived(Base): ...

    held = Derived()
    return Times(lambda: held.value), partial(setattr, held if by_instance else Derived, "value")


def method():
    class Own(Variant):
        def helper(self):
            return 1.0

        def score(self, score, at):
            return score * self.helper()

    return Own(), lambda value: setattr(Own, "helper", lambda self: value)


def new_hook():
    class Own(SoftCap): ...

    return Own(2), lambda value: setattr(Own, "mask", lambda self, at: at.key < value)


def identity():
    first, held = object(), [object()]
    return Times(lambda: 2.0 if held[0] is first else 1.0), lambda _: held.__setitem__(0, first)


def context():
    variable = ContextVar("factor", default=1.0)
    return Times(lambda: variable.get()), variable.set


def imported():
    def read():
        import test_variant_cache

        return test_variant_cache.FACTOR

    return Times(read), partial(setattr, THIS, "FACTOR")


@dataclass(slots=True)
class Slots:
    value: float = 0.0


class Indirect:
    @property
    def doubled(self):
        return 2 * self.value

    def __getitem__(self, power):
        return self.value**power


KEPT = {
    "global": lambda: (Times(lambda: FACTOR), partial(setattr, THIS, "FACTOR")),
    "closure": closure,
    "default": default,
    "method": method,
    "new hook": new_hook,
    "identity": identity,
    "subclass's attribute": partial(hidden_class_attribute, by_instance=False),
    "instance's attribute": partial(hidden_class_attribute, by_instance=True),
    "class": lambda: attribute(type("Holder", (), {})),
    "module": lambda: attribute(ModuleType("settings")),
    "PyTorch module": lambda: attribute(torch.nn.Linear(1, 1)),
    "function's attribute": lambda: attribute(lambda: None),
    "slots": lambda: attribute(Slots()),
    "property": lambda: attribute(Indirect(), lambda x: x.doubled),
    "operator": lambda: attribute(Indirect(), lambda x: x[2]),
    "__dict__": lambda: attribute(SimpleNamespace(), lambda x: sum(x.__dict__.values())),
    "list": lambda: item([1.0], 0),
    "dict": lambda: item({"a": 1.0}, "a"),
}
NEVER_KEPT = {
    "array": lambda: item(np.ones(1), 0),
    "tensor": lambda: (lambda x: (Times(lambda: float(x)), x.fill_))(torch.ones(())),
    "computed name": lambda: attribute(Slots(), lambda x: getattr(x, "eulav"[::-1])),
    "thread's own": lambda: attribute(threading.local()),
    "context": context,
    "import": imported,
}


@pytest.mark.parametrize("name", KEPT | NEVER_KEPT)
def test_a_change_is_followed(name, traces):
    variant, change = (KEPT | NEVER_KEPT)[name]()
    before = program(variant)
    traces.reset_mock()
    assert program(variant) == before and traces.called == (name in NEVER_KEPT)
    change(3.0)
    assert program(variant) != before


def test_the_environment_is_followed(monkeypatch):
    variant, programs = Times(lambda: float(os.environ.get("A_FACTOR", 1))), set()
    for value in "23":
        monkeypatch.setenv("A_FACTOR", value)
        programs |= {program(variant), program(variant)}
    assert len(programs) == 2


def test_equal_numbers_that_trace_differently():
    variant, change = closure()
    for value in (0.0, -0.0, 0, False, math.nan, 1, 1.0, np.float32(1)) * 2:
        change(value)
        program(variant)
        program(type("Own", (Variant,), {"mask": lambda _, at, x=value: at.key < x})())


def test_a_hook_that_changes_what_it_reads_is_traced_in_every_call():
    held = [1.0]

    def doubling():
        held[0] *= 2
        return held[0]

    assert len({bind(Times(doubling), 2)[0].program for _ in range(4)}) == 4


def test_hooks_that_settle_after_many_changes_are_kept_again(monkeypatch):
    variant, change = closure()
    for value in [*range(70), *[0.5] * 16]:
        change(value)
        bind(variant, 2)
    monkeypatch.setattr(trace_cache, "trace", Mock(side_effect=AssertionError))
    assert "0.5" in program(variant)


class Usual(Variant):
    def __init__(self, window, options):
        self.window, self.options = window, options

    def score(self, score, at):
        terms = [torch.tanh(score) * math.sqrt(2), functional.relu(score)]
        terms.append(where(at.key > 0, self.options.kind.value, torch.finfo(torch.float32).min))
        return sum(terms) if self.options.causal else score

    def mask(self, at):
        return abs(at.query - at.key) < self.window


def test_usual_variants_are_traced_in_their_first_call_only(traces):
    options = namedtuple("Options", "kind causal")(Enum("Kind", "one").one, True)

    def variants(n):
        x = torch.ones(2, n)
        return SoftCap(n), [Alibi(x[:, 0]), Usual(n, options)], Everything(x, n), closure()[0]

    first = [program(x) for x in variants(2)]
    traces.reset_mock()
    assert [program(x) for x in variants(3)] == first and not traces.called


def test_a_variant_and_what_it_holds_are_not_kept_alive(traces):
    held = Indirect()
    variant, alive = attribute(held)[0], weakref.ref(held)
    program(variant)
    del variant, held
    traces.reset_mock()
    gc.collect()
    assert alive() is None


def test_a_profiler_stays_on():
    with cProfile.Profile():
        active = sys.getprofile()
        program(closure()[0])
        assert sys.getprofile() is active


def test_a_built_in_variant_that_holds_code_is_guarded():
    variant = SoftCap(5)
    usual = bind(variant, None)[0].program
    variant.cap = True  # a flag is code, and no argument of the kernel
    assert bind(variant, None)[0].program != usual
    variant = SoftCap(5)
    variant.score = lambda score, at: score * FACTOR
    first = bind(variant, None)[0].program
    THIS.FACTOR = 2.0
    assert len({usual, first, bind(variant, None)[0].program}) == 3
