"""The simulator notices when FlashAttention-4 is broken. Run with -s for the tally."""

import pytest
from fa4_cases import CASES
from fa4_problem import Problem

from ptxsim import simulate
from ptxsim.mutation import harmless, mutants, summary, verdict

# On one SM, so that a persistent CTA takes every tile; with more key blocks than stages.
SHAPES = {
    "sm_90a-causal": {},
    "sm_100a-causal": {"queries": (140,), "keys": (420,), "heads": 3},
}

DRAIN = "it only drains a pipeline just before the warp exits: no access depends on it"
# By PTX line, which the pinned wheel and DSL fix.
EXPLAINED = {
    "sm_90a-causal": {
        (441, 459): DRAIN,
        (2401,): "the warp groups take turns only for speed: no data passes with a turn",
        (3113,): "it frees Q for a next tile, but this CTA has only one",
        (3380,): "O is staged over Q, but each warp overwrites only the rows that it alone read",
    },
    "sm_100a-causal": {
        (212,): "a second barrier follows before any mbarrier is used",
        (860, 873, 891, 909, 920, 930, 6108, 7579): DRAIN,
        (
            554,
            592,
        ): "the wait before this one is for a commit that follows the last MMA with this Q",
        (1908, 3280, 4816): (
            "softmax next writes its statistics after new scores, whose MMA follows one that waits "
            "for the correction warps, which by then have read the old statistics"
        ),
    },
}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(x, marks=[pytest.mark.full] * (x.arch == "sm_100a"))
        for x in CASES
        if str(x) in SHAPES
    ],
    ids=str,
)
def test_mutants_are_caught_or_explained(fa4_kernels, case):
    problem = Problem(case._replace(**SHAPES[str(case)]), fa4_kernels(case.arch, case.name))
    healthy = simulate(problem.launch, sms=1, strict=False)
    problem.check()
    options = {"sms": 1, "seeds": range(4), "tolerated": healthy.warnings}
    verdicts = {
        mutant: verdict(mutant, problem.poison_outputs, problem.check, **options)
        for mutant in mutants(problem.launch, healthy)
    }
    by_line = {line: why for lines, why in EXPLAINED[str(case)].items() for line in lines}
    reasons = {
        mutant: harmless(mutant, healthy) or by_line.get(getattr(mutant.instruction, "line", None))
        for mutant, how in verdicts.items()
        if not how
    }
    print(summary(verdicts, reasons))
    assert len(reasons) <= 0.1 * len(verdicts)
    assert [str(mutant) for mutant, reason in reasons.items() if not reason] == []
