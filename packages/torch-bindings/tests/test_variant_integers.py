"""A hook's integers: int64 entries keep all their bits, and operations give what PyTorch's do."""

import pytest
import torch

from cute_attention import TraceError, Variant, attention, mla_decode, where
from support.attention import assert_close, limits_of, make_qkv

LOWEST, HIGHEST = -(1 << 63), (1 << 63) - 1
A = [0, 1, -1, 1 << 32, -(1 << 32), (1 << 32) + 1, 1 << 31, 0x123456789ABCDEF, LOWEST, HIGHEST]
A += [-0x76543210FEDCBA9, 3 << 40, 7, -7, (1 << 53) + 1, 0xFFFFFFFF]
B = [1 << 32, -3, 1 << 33, 1 << 32, 5, 1, -(1 << 31), 0x100000007, 3, LOWEST]
B += [-(1 << 35), 1 << 40, -(1 << 34), 2, 1 << 53, -1]
#: Of two int64s, and an int32 `n` from 0 to 15. Tensors take all of these too.
OPERATIONS = [
    lambda a, b, n: a + b - n,
    lambda a, b, n: a * b + (-a) * n + a**2,
    lambda a, b, n: a // b,
    lambda a, b, n: a % b + a % 1000 + a // (n + 1),
    lambda a, b, n: (a & b) ^ ~a | (b & 0xFFFFFFFF),
    lambda a, b, n: (a << (5 * n - 2)) ^ (a >> (5 * n - 2)),
    lambda a, b, n: (n + 1 << (3 * n - 4)) ^ (-77 * n >> (3 * n - 4)),
    lambda a, b, n: (a == b) + 2 * (a < b) + 4 * (a >= 1 << 31) + 8 * (a != 1 << 32),
    lambda a, b, n: a.minimum(b) ^ a.clamp(min=-(1 << 40)) ^ abs(b),
    lambda a, b, n: torch.where(n > 7, a, n) + (n.long() << 40),
    lambda a, b, n: a.int() + (b >> 3).float().long(),
    lambda a, b, n: (n * 0x9E3779B1) >> 7,
]


class Calculator(Variant):
    """Each channel of the output is one byte of an operation's result."""

    def __init__(self, a, b, table):
        self.a, self.b, self.table = a, b, table

    def output(self, value, at):
        a, b, n = self.a[at.query], self.b[at.query], at.query
        results = [operation(a, b, n) for operation in OPERATIONS]
        results += [self.table[a], n < 3_000_000_000, a // 0, (a * 1e30).long()]
        result = results[0]
        for index in range(1, len(results)):
            result = where(at.channel >> 3 == index, results[index], result)
        return (result >> 8 * (at.channel & 7)) & 255


def calculate(q):
    a, b = torch.tensor([A, B])
    n, table = torch.arange(16, dtype=torch.int32), torch.tensor([5, 6 << 32, -7])
    results = [operation(a, b, n) for operation in OPERATIONS]
    saturated = torch.where(a < 0, LOWEST, a.sign() * HIGHEST)
    results += [table[a.clamp(0, 2)], torch.ones(16), torch.zeros(16), saturated]
    out = attention(q, q, q, variant=Calculator(*(x.to(q.device) for x in (a, b, table))))
    got = out[0, :, 0].cpu().to(torch.uint8).view(torch.int64)
    assert got.T.tolist() == [x.long().tolist() for x in results]


def test_operations_in_the_reference():
    calculate(torch.ones(1, 16, 1, 128))


@pytest.mark.full
def test_operations_in_a_kernel(target):
    calculate(torch.ones(1, 16, 1, 128, dtype=torch.float16, device=target.torch_device))


class Documents(Variant):
    def __init__(self, ids):
        self.ids = ids

    def mask(self, at):
        return self.ids[at.query] == self.ids[at.key]


def two_documents(device):
    """Of 40 and 24 tokens, with ids whose low words are equal."""
    return Documents(torch.tensor([5 + (1 << 32)] * 40 + [5 + (2 << 32)] * 24, device=device))


def second_document(q, k, v):
    scores = torch.einsum("ihd,jhd->ihj", q.double(), k.double()) * q.shape[-1] ** -0.5
    return torch.einsum("ihj,jhd->ihd", scores.softmax(-1), v.double())


@pytest.mark.one_arch
def test_ids_that_differ_in_their_high_bits(target):
    q, k, v = make_qkv(target, (1, 64), (1, 64), (2, 2), (64, 64))
    out = attention(q, k, v, variant=two_documents(q.device))
    exact = second_document(*(x[0, 40:] for x in (q, k, v)))
    assert_close(out[0, 40:], None, exact, None, *limits_of(q, k))


@pytest.mark.full
def test_such_ids_in_the_backward_pass(target):
    inputs = [x.requires_grad_() for x in make_qkv(target, (1, 64), (1, 64), (2, 2), (64, 64))]
    out = attention(*inputs, variant=two_documents(inputs[0].device))[0, 40:]
    exact, grad = second_document(*(x[0, 40:] for x in inputs)), torch.randn_like(out)
    gradients = (torch.autograd.grad(x, inputs, grad.to(x.dtype)) for x in (out, exact))
    for got, wanted in zip(*gradients, strict=True):
        assert not got[0, :40].any()
        assert (got - wanted).float().norm() < 1e-2 * wanted.float().norm()


@pytest.mark.full
def test_such_ids_in_latent_attention(target):
    q, kv = (
        torch.randn(1, n, h, 576).to(target.torch_device).bfloat16() for n, h in ((1, 5), (64, 1))
    )
    out = mla_decode(q, kv, variant=two_documents(q.device))
    keys = kv[0, 40:].expand(-1, 5, -1)
    assert_close(out[0], None, second_document(q[0], keys, keys[..., :512]), None, *limits_of(q, q))


class Offset(Variant):
    def __init__(self, offset):
        self.offset = offset

    def mask(self, at):
        return at.key + self.offset < 1 << 64


@pytest.mark.parametrize(
    ("offset", "error", "message"),
    [
        (1 << 31, ValueError, "Offset.offset must fit a 32-bit integer or be an int64 tensor"),
        (torch.zeros((), dtype=torch.uint32), TypeError, "Offset.offset must be one of .*uint32"),
        (0, TraceError, "integers have 64 bits at most"),
    ],
)
def test_what_does_not_fit_is_refused(offset, error, message):
    x = torch.ones(1, 2, 2, 8)
    with pytest.raises(error, match=message):
        attention(x, x, x, variant=Offset(offset))
