"""Kernels that others wrote, and run on real GPUs, give the right answers in the simulator."""

import gc
import time

import pytest
from fa4_cases import CASES
from fa4_problem import Problem
from fa4_repair import TCGEN05_OMISSIONS, with_tcgen05_fences

from ptxsim import MissingFence, simulate
from ptxsim.forms import CHECKED_FORMS, format_forms, should_update
from ptxsim.program import load


@pytest.fixture(scope="module")
def checked(fa4_kernels):
    """A function from a case to the reports of runs whose results were right."""
    reports = {}

    def check(case):
        if case not in reports:
            problem, runs = Problem(case, fa4_kernels(case.arch)), []
            for seed, sms in enumerate((2, 2, 4)):
                problem.poison_outputs()
                runs.append(simulate(problem.launch, seed=seed, sms=sms, strict=False))
                error = problem.check()
            print(f"{case}: relative error {error:.1e}")
            reports[case] = runs
        return reports[case]

    return check


@pytest.mark.parametrize("case", CASES, ids=str)
def test_results_match_float64(checked, case):
    omitted = TCGEN05_OMISSIONS if case.arch == "sm_100a" else set()
    if case.page:  # keys come by cp.async, and go to the tensor cores without a proxy fence
        omitted = omitted | {"fence.proxy.async"}
    for report in checked(case):
        assert set(report.warnings) == omitted
        assert any("cta_group::2" in form for form in report.executed_forms) == (case.ctas == 2)


@pytest.mark.parametrize("case", [c for c in CASES if c.arch == "sm_100a" and not c.page], ids=str)
def test_strict_mode_asks_for_no_more_than_the_manuals_fences(fa4_kernels, case):
    problem = Problem(case, fa4_kernels(case.arch))
    with pytest.raises(MissingFence):
        simulate(problem.launch)
    problem.poison_outputs()
    simulate(with_tcgen05_fences(problem.launch))
    problem.check()


@pytest.mark.parametrize("case", [c for c in CASES if c.name == "256x256"], ids=str)
def test_a_small_case_takes_under_two_seconds(fa4_kernels, case):
    problem = Problem(case, fa4_kernels(case.arch))
    load.cache_clear()  # decoding counts
    gc.collect()  # the garbage of earlier tests does not
    start = time.thread_time()
    simulate(problem.launch, strict=False)
    seconds = time.thread_time() - start
    print(f"{case}: {seconds:.2f} s")
    assert seconds < 2


def test_the_list_of_checked_forms_is_what_these_runs_executed(checked):
    forms = {form for case in CASES for report in checked(case) for form in report.executed_forms}
    listing = CHECKED_FORMS / "flash-attn-4.txt"
    if should_update():
        listing.write_text(format_forms(forms))
    assert listing.read_text() == format_forms(forms), "run again with UPDATE_CHECKED_FORMS=1"
