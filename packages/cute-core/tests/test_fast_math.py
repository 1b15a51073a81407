import random
from dataclasses import dataclass

import numpy as np
import pytest
from cutlass import Float32, Int32

from cute_core import Address, Record
from cute_core import fast_math as fm
from cute_core.fast_math import Divisor
from cute_core.runtime.spec import Block, Pointer, Spec
from support.memory import array, global_thread

LARGEST = 2**31 - 1
EDGES = sorted({min(2**bit + step, LARGEST) for bit in range(32) for step in (-1, 0, 1)})


def test_bit_counts_on_the_host():
    assert [fm.count_leading_zeros(x) for x in (0, 1, 255, LARGEST, -1)] == [32, 31, 24, 1, 0]
    assert [fm.floor_log2(x) for x in (0, 1, 2, 3, 1024, LARGEST)] == [-1, 0, 1, 1, 10, 30]


def test_divisor_is_exact_on_the_host():
    rng = random.Random(0)
    for value in [*EDGES[1:], *range(1, 300), *(rng.randint(1, LARGEST) for _ in range(300))]:
        divisor, top = Divisor.of(value), LARGEST // value * value
        assert divisor.multiplier < 2**32
        for dividend in (*EDGES, top, top - 1, value, value - 1, rng.randint(0, LARGEST)):
            assert divisor.divide(dividend) == divmod(dividend, value)


@pytest.mark.parametrize("value", [0, -3, 2**31])
def test_divisor_out_of_range(value):
    with pytest.raises(ValueError, match=f"got {value}"):
        Divisor.of(value)


class Arrays(Record):
    first: Address
    second: Address
    out: Address
    divisor: Divisor


@dataclass(frozen=True)
class EveryFunction(Spec):
    floats: bool
    block = Block(64)

    def example(self):
        return Arrays(Pointer(0), Pointer(1), Pointer(2), Divisor.of(7))

    def trace(self, params):
        kind, i = Float32 if self.floats else Int32, global_thread()
        x, y = array(kind, params.first)[i], array(kind, params.second)[i]
        results = [fm.warp_prefix_sum(y), fm.warp_sum(y), fm.warp_sum(y, 4), fm.warp_max(y)]
        if self.floats:
            results += [fm.exp2(x), fm.tanh(x * 0.125), fm.log2(x * x + 2)]
        else:
            results += [fm.count_leading_zeros(x), fm.floor_log2(x), *params.divisor.divide(x)]
            results += [*Divisor.of(fm.maximum(x, 1)).divide(LARGEST - i), *fm.divide(x, i + 1)]
        for row, value in enumerate(results):
            array(kind, params.out)[row * 128 + i] = value


def run(target, x, y):
    spec, out = (
        EveryFunction(target.arch, x.dtype.kind == "f"),
        target.array(np.zeros((12, 128), x.dtype)),
    )
    target.launch(spec, 2, spec.example(), target.array(x), target.array(y), out)
    results, warps = out.numpy(), y.reshape(4, 32)
    assert (results[0] == warps.cumsum(1).ravel()).all()
    assert (results[1] == warps.sum(1).repeat(32)).all()
    assert (results[2] == y.reshape(32, 4).sum(1).repeat(4)).all()
    assert (results[3] == warps.max(1).repeat(32)).all()
    return results[4:]


def test_integer_functions_in_a_kernel(target):
    rng = np.random.default_rng(0)
    x = np.array([*EDGES, *rng.integers(LARGEST, size=128 - len(EDGES))], np.int32)
    results, i = run(target, x, rng.integers(-999, 999, 128, np.int32)), np.arange(128)
    bits = np.array([int(value).bit_length() for value in x])
    expected = [
        32 - bits,
        bits - 1,
        *divmod(x, 7),
        *divmod(LARGEST - i, x.clip(1)),
        *divmod(x, i + 1),
    ]
    np.testing.assert_array_equal(results, expected)


def test_float_functions_in_a_kernel(target):
    rng = np.random.default_rng(0)
    x = np.array([-np.inf, 0, *rng.uniform(-30, 30, 126)], np.float32)
    results = run(target, x, rng.integers(-999, 999, 128).astype(np.float32))
    np.testing.assert_allclose(results[0], np.exp2(x.astype(float)), rtol=2**-22)
    np.testing.assert_allclose(results[1], np.tanh(x.astype(float) / 8), rtol=2**-11)
    np.testing.assert_allclose(results[2], np.log2(x.astype(float) ** 2 + 2), rtol=1e-6)


@dataclass(frozen=True)
class Polynomial(Spec):
    block = Block(1024)

    def example(self):
        return Arrays(Pointer(0), Pointer(0), Pointer(1), Divisor.of(1))

    def trace(self, params):
        x, out, i = array(Float32, params.first), array(Float32, params.out), 2 * global_thread()
        out[i], out[i + 1] = fm.exp2_pair_by_polynomial((x[i], x[i + 1]))


@pytest.mark.arch("sm_100a")
def test_polynomial_exp2_error_bound(target):
    rng, spec = np.random.default_rng(0), Polynomial(target.arch)
    edges = [-np.inf, -1e30, -127, 0, 8, -126, -1e-9, 127.5]
    x = np.array([*edges, *np.linspace(-1, 1, 8184), *rng.uniform(-126, 127, 8192)], np.float32)
    out = target.array(np.zeros_like(x))
    target.launch(spec, 8, spec.example(), target.array(x), out)
    assert out.numpy()[:5].tolist() == [0, 0, 0, 1, 256]
    np.testing.assert_allclose(out.numpy()[3:], np.exp2(x[3:].astype(float)), rtol=9e-5)
