"""The simulator notices when the project's own kernels are broken. Run with -s for the tally."""

import pytest
from prefill_runs import PrefillRun

from cute_fmha_prefill.plan import ARCHITECTURES
from ptxsim.mutation import harmless, mutants, summary, verdict


def explain(mutant, healthy):
    instruction = mutant.instruction
    # Barrier 0, for the whole CTA, is the only one without a thread count.
    if instruction and instruction.opcode == "bar.sync" and len(instruction.operands) == 2:
        return "the warp groups take turns only for speed: no data passes with a turn"
    return harmless(mutant, healthy)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_prefill_mutants_are_caught_or_explained(arch):
    # Tiles of three key blocks down to one: some signals matter only between short tiles.
    run = PrefillRun(arch, 128, queries=(270,), keys=(270,), heads=4)
    (healthy,) = run.gpu.reports
    broken = mutants(run.gpu.launch, healthy)
    verdicts = {mutant: verdict(mutant, run.reset, run.check, sms=1) for mutant in broken}
    reasons = {mutant: explain(mutant, healthy) for mutant, how in verdicts.items() if not how}
    print(summary(verdicts, reasons))
    kinds = {
        "drop wait",
        "drop arrive",
        "drop commit",
        "drop fence",
        "change swizzle",
        "change phase",
    }
    assert kinds <= {mutant.change for mutant in verdicts}
    assert len(reasons) <= 0.1 * len(verdicts)
    assert [str(mutant) for mutant, reason in reasons.items() if not reason] == []
