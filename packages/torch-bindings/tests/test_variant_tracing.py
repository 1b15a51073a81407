"""What a hook may do, what compiles, and how the rest is refused."""

import math
import operator
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch._dynamo

import cute_attention
import cute_core
import cute_fmha_prefill
import cute_mla_decode
from cute_attention import Alibi, SoftCap, TraceError, Variant, attention, mla_decode, where
from cute_core.attention.variants.binding import bind
from cute_core.runtime import cache
from cute_core.runtime.launch import Plan
from support.attention import check, make_qkv
from support.latent import make_paged
from support.variants import Everything

TABLE_DTYPES = "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32"
#: Of a float `x` and an int `n`, each of either sign. Tensors take all of these too.
OPERATIONS = [
    lambda x, n: (2 - x) / (n * n + 1) + 3 / (x.abs() + 1),
    lambda x, n: n // 3 + 40 // (2 * n + 1) + (-n) // -4,
    lambda x, n: n % 5 - 7 % (2 * n + 1),
    lambda x, n: x // 0.75 + x % 0.5 + x.floor() + x.int(),
    lambda x, n: ((n << 2) ^ (n >> 1) | 1) & ~6,
    lambda x, n: (1 << (n & 3)) + abs(n) + n**2,
    lambda x, n: ((x > 0) & (n <= 3) | ~(n != 2) ^ (x >= 1)).float() + (n == 0) + (x < n),
    lambda x, n: x.exp() + x.exp2() + 2**x,
    lambda x, n: (x.square() + 1).log() + (n.abs() + 2).float().log2(),
    lambda x, n: x.tanh() + x.sigmoid() + x.relu() + x**3,
    lambda x, n: x.abs().sqrt() + (x * x + 1).rsqrt() + (x.abs() + 1).pow(-1.5),
    lambda x, n: x.clamp(-1, 0.5) + n.clamp(max=2) + x.minimum(-x) + n.maximum(-n),
    lambda x, n: torch.where(n > 0, torch.exp(x), torch.maximum(x, -x)) + x.logaddexp(2 * x),
    lambda x, n: np.float64(0.5) * x,
    lambda x, n: (n - 4).float() * (-n).float() + abs(3 - n).float(),
]


class Calculator(Variant):
    """Each channel of the output is one operation, or one table's entry."""

    def __init__(self, tables):
        self.tables = tables

    def output(self, value, at):
        n = at.query - 8
        results = [operation(n * 0.375, n) for operation in OPERATIONS]
        results += [table[n + 4] + 0.0 + table[-1] for table in self.tables]
        for channel, result in enumerate(results):
            value = where(at.channel == channel, result, value)
        return value


def calculate(q):
    numbers = torch.arange(9, device=q.device) * 9 - 18
    tables = [numbers.to(getattr(torch, name)).repeat_interleave(2)[::2] for name in TABLE_DTYPES]
    n = torch.arange(-8, 8, device=q.device)
    columns = [operation(n * 0.375, n) for operation in OPERATIONS]
    columns += [x.float()[(n + 4).clamp(0, 8)] + x.float()[-1] for x in tables]
    out = attention(q, q, q, variant=Calculator(tables))[0, :, 0, : len(columns)]
    torch.testing.assert_close(out.float(), torch.stack(columns, 1), rtol=2e-3, atol=1e-5)


def test_operations_in_the_reference():
    calculate(torch.ones(1, 16, 1, 64))


@pytest.mark.one_arch
def test_operations_in_a_kernel(target):
    calculate(torch.ones(1, 16, 1, 64, dtype=torch.float16, device=target.torch_device))


def scoring(function):
    return type("Mine", (Variant,), {"score": lambda self, score, at: function(score, at)})()


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda s, at: s.sin(), r"\.sin cannot"),
        (lambda s, at: torch.erf(s), "torch.erf cannot"),
        (lambda s, at: math.cos(s), r"(?s)`math`.*math\.cos\(s\)"),
        (lambda s, at: np.exp(s), r"np\.exp"),
        (lambda s, at: divmod(at.key, 2)[0], "divmod"),
        (lambda s, at: s if at.key > 0 else 0, "`if`.*use where"),
        (lambda s, at: max(s, 0), "`max`"),
        (lambda s, at: s * [1, 2][at.head], "Python index"),
        (lambda s, at: s * torch.ones(2)[at.head], "outside the variant"),
        (lambda s, at: s + torch.ones(()), "outside the variant"),
        (lambda s, at: s & 1, "bitwise and of floats"),
        (lambda s, at: operator.matmul(s, s), "`@`"),
        (lambda s, at: s + at.channel, "at.channel .* this hook has request, head"),
        (lambda s, at: None, "returns None"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_traced_is_named(function, named):
    x = torch.ones(1, 2, 2, 8)
    with pytest.raises(TraceError, match=named) as caught:
        attention(x, x, x, variant=scoring(function))
    assert str(caught.value).startswith("Mine.score: ")


class Flagged(Variant):
    def __init__(self, flag):
        self.flag = flag

    def score(self, score, at):
        return where(self.flag == 1, 2 * score, score)


@pytest.mark.parametrize(
    ("variant", "error", "message"),
    [
        (Flagged(torch.ones(1)), TraceError, "arithmetic on a whole tensor"),
        (Everything(torch.ones(0, 2), 3), ValueError, "tensor must not be empty"),
        (type("Typo", (Variant,), {"score_mod": print})(), TypeError, "Typo must override one of"),
        (Everything(Alibi(torch.ones(3)), 3), ValueError, "slopes must have shape"),
    ],
)
def test_mistakes_are_not_silent(variant, error, message):
    x = torch.ones(1, 2, 2, 8)
    with pytest.raises(error, match=message):
        attention(x, x, x, variant=variant)


def test_an_empty_batch_may_have_empty_tensors():
    x = torch.ones(0, 2, 2, 8)
    assert attention(x, x, x, variant=Everything(torch.ones(0, 2), 3)).shape == x.shape


@dataclass(frozen=True, slots=True)
class Slotted(Variant):
    factor: float

    def score(self, score, at):
        return score * self.factor


class Calling(Variant):
    def __init__(self, function):
        self.function, self.weight = function, 1.0  # data, though named like a hook

    def score(self, score, at):
        return self.function(score) * self.weight


@pytest.mark.parametrize("compiles", [False, True])
def test_slots_and_closures(compiles):
    torch._dynamo.reset()
    call = torch.compile(attention, fullgraph=True, backend="eager") if compiles else attention
    x = torch.randn(1, 3, 2, 8)
    for factor in (2.0, 3.0):
        for variant in (Slotted(factor), Calling((lambda c: lambda s: s * c)(factor))):
            out = call(x, x, x, variant=variant, scale=1.0)
            torch.testing.assert_close(out, attention(x, x, x, scale=factor))


@pytest.mark.one_arch
def test_new_values_never_compile(target, monkeypatch):
    q, k, v = make_qkv(target, (1, 5), (1, 9), dims=(64, 64))
    first, _ = check(q, k, v, variant=SoftCap(3))
    monkeypatch.setenv("CUTE_KERNEL_COMPILE", "never")
    second, _ = check(q, k, v, variant=SoftCap(0.5))
    assert not torch.equal(first, second)


def test_the_program_follows_the_code_and_not_the_values():
    def program(variant):
        return bind(variant, 2)[0].program

    ones, factor = torch.ones(2, 2), 2.0
    assert program(Everything(ones, 3)) == program(Everything(torch.zeros(7, 5).T, 9))
    assert program(Everything(ones, 3)) != program(Everything(ones.half(), 3))
    variant = scoring(lambda s, at: s * factor)
    programs = [program(variant)]
    factor = 3.0  # a closure's or a global's value is code
    programs.append(program(variant))
    type(variant).score = lambda self, score, at: score + 3.0
    programs.append(program(variant))
    specs = (
        cute_fmha_prefill.forward.kernel_spec("sm_90a", "float16", 64, 64, variant=x)
        for x in programs
    )
    assert len(set(map(cache.path, specs))) == 3


@pytest.mark.one_arch
def test_precompile_covers_the_calls(target, monkeypatch):
    asked, ran = [], []
    monkeypatch.setattr(cute_core, "precompile", lambda specs, **_: asked.extend(specs))
    options = {"mla_dtypes": [torch.bfloat16], "architectures": [target.arch]}
    cute_attention.precompile(variants=[Everything(torch.ones(1, 1), 1)], **options)
    bind = Plan.bind

    def spying(plan, *arguments):
        ran.extend(launch.spec for launch in plan.launches)
        return bind(plan, *arguments)

    monkeypatch.setattr(Plan, "bind", spying)
    q, k, v = make_qkv(target, (1, 1), (1, 1001), heads=(3, 1))
    options = {"variant": Everything(q.new_ones(3, 2).float(), 3), "sink": q[0, 0, :, 0]}
    attention(q, k, v, **options)
    mla_decode(*make_paged(target, [9], 1, heads=3), **options)
    assert len(ran) == 3 and set(ran) <= set(asked)


@pytest.mark.one_arch
def test_through_dlpack(target):
    q, k, v = make_qkv(target, (1, 5), (1, 9), dims=(64, 64))
    out, size = torch.empty_like(q), cute_fmha_prefill.workspace_bytes(batch=1, head_dim=64)
    workspace = q.new_empty(size, dtype=torch.uint8)  # without one, another kernel would run
    cute_fmha_prefill.attention(q, k, v, out=out, workspace=workspace, variant=SoftCap(2))
    assert torch.equal(out, attention(q, k, v, variant=SoftCap(2)))
    inputs = make_paged(target, [9], 1, heads=3)
    options = {"variant": Everything(q.new_ones(3, 2).float(), 3), "sink": q[0, 0, 0, :3]}
    out, size = q.new_empty(1, 1, 3, 512), cute_mla_decode.workspace_bytes(batch=1, heads=3)
    cute_mla_decode.mla_decode(*inputs, out=out, workspace=q.new_empty(size).byte(), **options)
    assert torch.equal(out, mla_decode(*inputs, **options))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_under_torch_compile(device, dynamic):
    def layer(q, latent, slopes, own):
        variants = [Alibi(slopes), SoftCap(5), own]
        return attention(q, q, q, variant=variants), mla_decode(
            latent, latent[:, :, 0], variant=own
        )

    torch._dynamo.reset()
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend=backend)
    for _ in range(2):
        q, latent = (torch.randn(1, 5, 2, n, device=device).bfloat16() for n in (64, 576))
        inputs = (
            q,
            latent,
            torch.rand(2, device=device),
            Everything(torch.rand(2, 2, device=device), 3),
        )
        assert all(map(torch.equal, compiled(*inputs), layer(*inputs)))


def test_the_reference_differentiates_a_variants_tensors():
    q, slopes = torch.randn(1, 4, 2, 8).double(), torch.rand(2).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: attention(q, q, q, variant=Alibi(x)), slopes)
