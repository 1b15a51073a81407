"""Third-party latent attention kernels, 16-bit and FP8, give the right answers in the simulator."""

import pytest
from fa4_repair import TCGEN05_OMISSIONS
from mla_cases import FP8, MLA_CASES
from mla_problem import MlaProblem

from ptxsim import simulate
from ptxsim.forms import CHECKED_FORMS, format_forms, should_update


def liberties(case):
    """Where the kernel departs from the manual."""
    if case.library == "flashinfer-python":
        # Its second softmax group addresses lanes by an unreduced thread index, and it stores a
        # row's sum while another warp loads four columns for the other three.
        own = {"own lanes", "no race of tcgen05.ld and .st", "tcgen05.wait::st"}
        return TCGEN05_OMISSIONS | own
    return TCGEN05_OMISSIONS | ({"one cluster arrival at a time"} if case.ctas == 2 else set())


@pytest.fixture(scope="module")
def checked(mla_kernels):
    """A function from a case to the reports of runs whose results were right."""
    reports = {}

    def check(case):
        if case not in reports:
            problem, runs = MlaProblem(case, mla_kernels), []
            for seed, sms in enumerate((2, 2, 4)):
                problem.poison_outputs()
                runs.append(simulate(problem.launch, seed=seed, sms=sms, strict=False))
                error = problem.check()
            print(f"{case}: relative error {error:.1e}")
            reports[case] = runs
        return reports[case]

    return check


@pytest.mark.parametrize("case", MLA_CASES, ids=str)
def test_results_match_float64(checked, case):
    group = "cta_group::2" if case.ctas == 2 else "ws.cta_group::1"
    kind = "f8f6f4" if case.dtype == FP8 else "f16"
    # Nothing waits for FlashInfer's last commits, so in some schedules they come too late.
    by_chance = {"no commit after the exit"} if case.library == "flashinfer-python" else set()
    for report in checked(case):
        assert set(report.warnings) - by_chance == liberties(case)
        assert f"tcgen05.mma.{group}.kind::{kind} with A in shared memory" in report.executed_forms


def test_the_list_of_checked_forms_is_what_these_runs_executed(checked):
    reports = [report for case in MLA_CASES for report in checked(case)]
    text = format_forms(form for report in reports for form in report.executed_forms)
    listing = CHECKED_FORMS / "latent-attention.txt"
    if should_update():
        listing.write_text(text)
    assert listing.read_text() == text, "run again with UPDATE_CHECKED_FORMS=1"
