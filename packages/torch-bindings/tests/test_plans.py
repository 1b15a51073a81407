"""A kept plan is used for calls like its own, and for no others."""

from functools import partial
from itertools import zip_longest
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cute_attention._runtime import plans as module
from cute_core.attention.variants.binding import PLAIN
from cute_core.operation import Operation, arguments


class Any4(Operation):
    a, b, c, d = (arguments.tensor() for _ in range(4))
    option = arguments.FLAG


@pytest.fixture(params=["with guards", "without"])
def plans(request, monkeypatch):
    """Each plan returns a token of its own."""

    def runner_maker(planner, arguments):
        if any(
            not isinstance(x, torch.Tensor) or x.is_nested
            for x in map(arguments.get, "abcd")
            if x is not None
        ):
            raise TypeError("the planner names it")
        return lambda sizes: partial(lambda token, *_: token, object())

    monkeypatch.setattr(module, "runner_maker", runner_maker)
    if request.param == "without":
        monkeypatch.setattr(module.torch_internals, "TensorGuards", None)
    kept = module.Plans(SimpleNamespace(operation=Any4))

    def run(tensors, options):
        """Thrice, as a plan gets its guards at its second use."""
        named = dict(zip_longest("abcd", tensors), option=options, variant=PLAIN)
        try:
            first, _, _ = (kept.run(named) for _ in range(3))
        except TypeError as error:
            assert str(error) == "the planner names it"
            return error
        return first

    return SimpleNamespace(run=run)


def new(*shape, **options):
    return torch.zeros(shape or (4, 8), **options)


def test_other_tensors_of_the_same_kind_share_a_plan(plans):
    x = new()
    first = plans.run((x, x, None), (1,))
    for tensors in [(x, x, None), (x, new(), None), (new(requires_grad=True), x, None)] * 2:
        assert plans.run(tensors, (1,)) is first
        with torch.inference_mode():
            assert plans.run(tensors, (1,)) is first


@pytest.mark.parametrize("twins", [False, True])
@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize(
    "other",
    [
        new(4, 9),
        new(4, 8, 1),
        new(8, 4).T,
        new(dtype=torch.int32),
        new(device="meta"),
        np.zeros((4, 8)),
        1,
    ],
    ids=["shape", "rank", "strides", "dtype", "device", "array", "number"],
)
def test_any_difference_makes_a_new_plan(plans, twins, place, other):
    tensors = [x := new(), x if twins else new(), None, None]
    first = plans.run(usual := tuple(tensors), ())
    tensors[place] = other
    assert plans.run(tuple(tensors), ()) is not first
    assert plans.run(usual, ()) is first


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("place", range(2))
def test_a_nested_tensor_reaches_the_planner(plans, place):
    tensors = [new(), new()]
    first = plans.run(tuple(tensors), ())
    tensors[place] = torch.nested.nested_tensor([new(8), new(3)])
    assert plans.run(tuple(tensors), ()) is not first


def test_absent_tensors_and_options_count(plans):
    x = new()
    calls = [((x, None), (1,)), ((None, x), (1,)), ((x, x), (1,)), ((x, None), (2,))]
    found = [plans.run(*call) for call in calls]
    assert len(set(found)) == len(calls)
    assert [plans.run(*call) for call in calls] == found


def test_a_tensor_that_changes_shape_in_place(plans):
    first = plans.run(tensors := (new(), new()), ())
    tensors[1].t_()
    assert plans.run(tensors, ()) is not first
