"""A call like the last one skips the choice of route, so whatever bears on that must be noticed."""

import gc
import weakref

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from cute_attention import attention, mla_decode, reference, sparse_mla
from cute_attention._runtime.plans import Plans
from cute_core.runtime.hook import hooked
from support.attention import make_qkv
from support.latent import make_paged

pytestmark = pytest.mark.one_arch


@pytest.fixture(params=["attention", "mla_decode", "sparse_mla"])
def warm(request, target):
    """A function of q that has just run, with its name, that q and the result."""
    if request.param == "attention":
        function, (q, *rest) = attention, make_qkv(target, (1, 3), (1, 5), heads=(1, 1))
    else:
        function, (q, *rest) = mla_decode, make_paged(target, [9], 1, heads=3)
    if request.param == "sparse_mla":
        function, rest = sparse_mla, [rest[0], rest[1][:, None, :1] * rest[0].shape[1]]
    return request.param, lambda q, **options: function(q, *rest, **options), q, function(q, *rest)


def test_it_takes_the_short_way_to_the_same_result(warm, monkeypatch):
    _, call, q, first = warm
    lse = call(q, return_lse=True)[1]
    call(q), call(q, return_lse=True)  # a plan gets its guards at its second use
    monkeypatch.setattr(Plans, "run", None)
    assert torch.equal(call(q.clone()), first)
    both = call(q, return_lse=True)
    assert type(both) is tuple and torch.equal(both[0], first) and torch.equal(both[1], lse)


def test_a_kept_plan_keeps_no_tensor(warm):
    _, call, q, _ = warm
    alive = weakref.ref(q := q.clone())
    call(q, scale=0.3), call(q, scale=0.3)
    del q
    gc.collect()
    assert alive() is None


def test_an_address_is_still_checked(warm):
    _, call, q, _ = warm
    with pytest.raises(ValueError, match="q must start at a multiple of 16 bytes"):
        call(q.new_zeros(q.numel() + 1)[1:].view(q.shape))


def test_a_gradient_is_given_or_refused(warm):
    name, call, q, _ = warm
    q = q.clone().requires_grad_()
    with torch.no_grad():
        call(q)
    if name == "attention":
        assert call(q).requires_grad
    else:
        with pytest.raises(NotImplementedError, match="q requires a gradient"):
            call(q)


def test_a_tangent_is_refused(warm):
    _, call, q, _ = warm
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward mode"):
        call(forward_ad.make_dual(q, q))


def test_a_dispatch_mode_sees_the_op(warm):
    name, call, q, _ = warm
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            seen.append(function.name())
            return function(*arguments, **options or {})

    call(q)
    with Watch():
        call(q), call(q)
    assert seen.count(f"cute_attention::{name}") == 2


@pytest.mark.parametrize("earlier_calls", [0, 3])
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_op(warm, earlier_calls, pre_dispatch):
    name, call, q, first = warm
    for _ in range(earlier_calls):
        call(q)
    for _ in range(3):
        graph = make_fx(lambda q: call(q), pre_dispatch=pre_dispatch)(q)
        assert f"cute_attention.{name}" in graph.code
    assert torch.equal(graph(q), first)


def test_a_fake_mode_launches_nothing(warm, monkeypatch):
    _, call, q, first = warm
    call(q), call(q)
    monkeypatch.setattr(Plans, "run", None)
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = call(q)
    assert isinstance(fake, FakeTensor) and fake.shape == first.shape


def test_a_whole_float_is_a_window_bound_in_a_first_call_too(target):
    q, k, v = make_qkv(target, (1, 3), (1, 5), heads=(1, 1))
    assert torch.equal(attention(q, k, v, window=(2.0, 0)), attention(q, k, v, window=(2, 0)))


def test_a_subclass_sees_the_op(warm):
    name, call, q, _ = warm
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            seen.append(str(function))
            return super().__torch_function__(function, types, arguments, options)

    with torch.inference_mode():
        call(q.as_subclass(Watched)), call(q.as_subclass(Watched))
    assert seen.count(f"cute_attention.{name}") == 2


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_jit_trace_records_the_op(warm):
    name, call, q, _ = warm
    assert f"cute_attention::{name}" in str(torch.jit.trace(call, q, check_trace=False).graph)


def test_cpu_tensors_go_back_to_the_reference(target):
    q, k, v = make_qkv(target, (1, 3), (1, 5), heads=(1, 1))
    attention(q, k, v)
    q, k, v = (x.cpu() for x in (q, k, v))
    with hooked(None):
        assert torch.equal(attention(q, k, v), reference.attention(q, k, v))


def test_eager_and_traced_calls_share_a_plan(warm, monkeypatch):
    """As when an engine warms up eagerly, and then compiles."""
    _, call, q, first = warm
    call(q)
    monkeypatch.setattr("cute_core.runtime.launch.Launcher.ready", None)
    assert torch.equal(torch.compile(call, backend="eager", fullgraph=True)(q), first)
    assert torch.equal(call(q, return_lse=False), first)


def test_other_tensors_leave_the_short_way_with_its_options(warm):
    _, call, q, _ = warm
    wide = torch.cat([q, q], dim=-1)[..., : q.shape[-1]]
    for _ in range(3):
        expected = call(q, scale=0.3, return_lse=True)
    for x, y in zip(call(wide, scale=0.3, return_lse=True), expected, strict=True):
        assert torch.equal(x, y)
    call(q, scale=0.3, return_lse=True)
    with pytest.raises(TypeError, match="q"):
        call(1, scale=0.3, return_lse=True)
