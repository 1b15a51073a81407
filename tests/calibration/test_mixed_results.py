"""The simulator reads A's type and B's from the fields where others' code puts them."""

import numpy as np
import pytest
from fa4_problem import aligned
from fa4_repair import with_tcgen05_fences
from mixed_cases import MIXED_CASES, K, N

from ptxsim import Launch, simulate
from ptxsim.forms import CHECKED_FORMS, format_forms, should_update
from ptxsim.numerics import narrow_bits, widen_bits


def operands(case):
    """The bits of small integers, whose sums are exact in any order."""
    random = np.random.default_rng(0)
    return [
        aligned(narrow_bits(random.integers(-8, 9, (rows, K)).astype(np.float32), kind))
        for rows, kind in ((case.rows, case.a_kind), (N, case.b_kind))
    ]


def product(a, a_kind, b, b_kind):
    return widen_bits(a, a_kind).astype(np.float64) @ widen_bits(b, b_kind).T


def run(case, folder, seed):
    """The result, and the run's report. The DSL emits no tcgen05 fences, so they are added."""
    out = aligned(np.full((case.rows, N), np.nan, np.float32))
    ptx, shared_bytes = (folder / f"{case}.ptx").read_text(), 1024 + (case.rows + N) * K
    launch = Launch(ptx, [*operands(case), out], block=(128, 1, 1), shared_bytes=shared_bytes)
    return out, simulate(with_tcgen05_fences(launch), seed=seed)


@pytest.fixture(scope="module")
def checked(mixed_kernels):
    """A function from a case to the forms of runs whose results were right."""

    def check(case):
        (a, b), forms = operands(case), set()
        for seed in range(3):
            out, report = run(case, mixed_kernels, seed)
            np.testing.assert_array_equal(out, product(a, case.a_kind, b, case.b_kind))
            forms |= report.executed_forms
        return forms

    return check


@pytest.mark.parametrize("case", MIXED_CASES, ids=str)
def test_results_are_exact(checked, case):
    mnemonic, memory = (
        ("tcgen05.mma", "tensor") if case.rows == 128 else ("tcgen05.mma.ws", "shared")
    )
    assert checked(case) >= {
        f"tcgen05.mma descriptor: A {case.a_kind}, B {case.b_kind}, M {case.rows}, cta_group::1",
        "tcgen05.mma operand: 8-bit B MN-major, swizzle 128",
        f"{mnemonic}.cta_group::1.kind::f8f6f4 with A in {memory} memory",
    }


@pytest.mark.parametrize("case", MIXED_CASES, ids=str)
def test_any_other_reading_of_the_types_gives_another_result(case):
    (a, b), (a_kind, b_kind, _) = operands(case), case
    right = product(a, a_kind, b, b_kind)
    for left_kind, right_kind in ((b_kind, a_kind), (a_kind, a_kind), (b_kind, b_kind)):
        error = product(a, left_kind, b, right_kind) - right
        assert np.linalg.norm(error) > 0.25 * np.linalg.norm(right)


def test_the_list_of_checked_forms_is_what_these_runs_executed(checked):
    text = format_forms(form for case in MIXED_CASES for form in checked(case))
    listing = CHECKED_FORMS / "mixed-types.txt"
    if should_update():
        listing.write_text(text)
    assert listing.read_text() == text, "run again with UPDATE_CHECKED_FORMS=1"
