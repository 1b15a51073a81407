"""The simulator notices when a backward kernel is broken, and runs what a GPU would be given."""

import json
import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from test_launch_descriptions import DUMP_IR, as_parameter, host_arguments

from cute_core.runtime.architectures import FIRST_OF_FAMILY
from cute_core.runtime.hook import hooked
from cute_fmha_prefill import attention_backward
from ptxsim.hook import SimulatedGpu, translate
from ptxsim.host_ir import HostFunction
from ptxsim.mutation import harmless, mutants, summary, verdict
from ptxsim.parse import parse

pytestmark = pytest.mark.full


class BackwardRun(SimulatedGpu):
    """One CTA or pair takes several tiles, of several steps. Any LSE will do to compare bits."""

    def __init__(self, arch, dims=(128, 128)):
        super().__init__(arch, sm_count=1)
        random, self.descriptions, self.addresses = np.random.default_rng(0), [], {}
        queries, keys = (250, 400) if arch == "sm_90a" else (380, 600 if dims[1] <= 128 else 400)

        def normal(tokens, dim):
            return random.standard_normal((1, tokens, 1, dim)).astype(np.float16)

        q, out, grad_out = (normal(queries, dim) for dim in (*dims, dims[1]))
        k, v = (normal(keys, dim) for dim in dims)
        self.gradients = {f"grad_{n}": np.empty_like(x) for n, x in (("q", q), ("k", k), ("v", v))}
        options = {"out": out, "grad_out": grad_out, "lse": np.full(q.shape[:-1], 5, np.float32)}
        options |= self.gradients | {"causal": True, "deterministic": True}
        with hooked(self):
            size = attention_backward(q, k, v, workspace=None, **options)
            self.workspace = np.empty(size, np.uint8)
            attention_backward(q, k, v, workspace=self.workspace, **options)
        self._alive, self._expected = (q, k, v, options), [x.copy() for x in self.written]

    def run(self, launch, addresses):
        self.descriptions.append(launch)
        self.addresses |= addresses
        if len(self.descriptions) == 2:
            self._prepared = self.workspace.copy()
        super().run(launch, addresses)

    @property
    def written(self):
        """By the main kernel."""
        return self.workspace, self.gradients["grad_k"], self.gradients["grad_v"]

    def reset(self):
        for x, value in zip(self.written, (self._prepared, np.nan, np.nan), strict=True):
            x[...] = value

    def check(self):
        assert all(map(np.array_equal, self.written, self._expected))


# Why a mutant survives. Each pattern is matched against the opcodes of the memory and barrier
# instructions in the order of the text, with a star before the one that was dropped.
REASONS = {
    r"\*griddepcontrol": "it waits for the kernel before, and simulated launches do not overlap",
    r"\*cp.async.wait_all": "it keeps a warp alive until its copies land, which no rule asks for",
    r"\*(fence.proxy.async.global|cp.async.bulk.wait_group) ": (
        "it orders global memory between CTAs, which the simulator does not check"
    ),
    r"async.global \*cp.async.bulk.wait_group.read": (
        "in a deterministic run, the step before waited for its strips to end its turn"
    ),
    r"\*tcgen05.wait::ld\S* ((st|cp|fence)\S* )*tcgen05.ld": (
        "the next load's wait covers this one before the columns are handed back"
    ),
    r"\*tcgen05.fence::after\S* tcgen05.ld\S* tcgen05.wait\S* st.global": (
        "dK and dV are issued before the last dQ, whose fence orders them too"
    ),
    r"\*(mbarrier.try\S* )?tcgen05.fence::after\S* mbarrier.try\S* tcgen05.st": (
        "these warps have read the last S and dP, so the MMAs are done with the held K and V"
    ),
    r"\*mbarrier.try\S* (cp.async.ca|mbarrier.arrive.expect_tx)": (
        "the loader has already waited for a stage that is freed after this one's last use"
    ),
    r"\*tcgen05.fence::after\S* (mbarrier.try\S* ){2}tcgen05.mma": (
        "in the serial order, this step's S has already waited for the same dQ to be read"
    ),
}
MEMORY_AND_BARRIERS = ("mbarrier", "tcgen05", "wgmma", "cp.", "fence", "st.", "bar.sync", "griddep")


def explain(mutant, instructions):
    if not mutant.change.startswith("drop"):
        return None
    opcodes = "".join(
        "*" * (one.line == mutant.instruction.line) + one.opcode + " "
        for one in instructions
        if one.opcode.startswith(MEMORY_AND_BARRIERS)
    )
    return next((why for pattern, why in REASONS.items() if re.search(pattern, opcodes)), None)


@pytest.mark.parametrize(
    ("arch", "dims"),
    [
        *((arch, (128, 128)) for arch in FIRST_OF_FAMILY.values()),
        ("sm_100a", (64, 64)),  # K and V in tensor memory
        ("sm_100a", (192, 128)),  # serial
        ("sm_100a", (256, 256)),  # folded
    ],
    ids=str,
)
def test_mutants_are_caught_or_explained(arch, dims):
    run = BackwardRun(arch, dims)
    healthy, launch = run.reports[1], translate(run.descriptions[1], run.addresses)
    verdicts = {x: verdict(x, run.reset, run.check, sms=1) for x in mutants(launch, healthy)}
    instructions = parse(launch.ptx).instructions
    survivors = [mutant for mutant, how in verdicts.items() if not how]
    reasons = {x: harmless(x, healthy) or explain(x, instructions) for x in survivors}
    print(summary(verdicts, reasons))
    assert [str(mutant) for mutant, reason in reasons.items() if not reason] == []


def test_the_host_functions_launch_what_the_simulator_does(tmp_path):
    run = BackwardRun("sm_90a")
    subprocess.run(
        [sys.executable, "-c", DUMP_IR, str(tmp_path)],
        input=pickle.dumps([launch.spec for launch in run.descriptions]),
        env=os.environ | {"CUTE_DSL_KEEP": "ir", "CUTE_DSL_DUMP_DIR": str(tmp_path)},
        check=True,
    )
    hosts = map(HostFunction, json.loads((tmp_path / "dumps.json").read_text()))
    for description, host in zip(run.descriptions, hosts, strict=True):
        real = host.launch(host_arguments(description, run.addresses))
        simulated = translate(description, run.addresses)
        for name in ("grid", "block", "shared_bytes"):
            assert getattr(real, name) == getattr(simulated, name), name
        for got, wanted, kind in zip(simulated.arguments, real.arguments, real.types, strict=True):
            assert as_parameter(got, kind) == as_parameter(wanted, kind)
