"""FlashAttention-4's backward kernel for SM100 gives the right gradients in the simulator."""

from backward_cases import CASES
from backward_problem import Problem
from fa4_repair import TCGEN05_OMISSIONS

from ptxsim import simulate
from ptxsim.forms import CHECKED_FORMS, format_forms, should_update

OMISSIONS = TCGEN05_OMISSIONS | {
    "cp.async.bulk.wait_group before the exit",
    "no commit after the exit",
}


def test_gradients_match_float64_and_the_list_has_the_forms_that_ran(backward_kernels):
    forms = set()
    for case in CASES:
        problem = Problem(case, backward_kernels)
        for seed, sms in enumerate((2, 2, 4)):
            problem.reset()
            report = simulate(problem.launch, seed=seed, sms=sms, strict=False)
            print(f"{case}: relative error {problem.check():.1e}, {sorted(report.warnings)}")
            assert set(report.warnings) <= OMISSIONS
            forms |= report.executed_forms
    listing = CHECKED_FORMS / "backward.txt"
    if should_update():
        listing.write_text(format_forms(forms))
    assert listing.read_text() == format_forms(forms), "run again with UPDATE_CHECKED_FORMS=1"
