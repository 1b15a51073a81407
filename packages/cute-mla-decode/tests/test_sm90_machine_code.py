"""What the assembler made of the Hopper kernels; either fault here would cost speed in silence."""

from itertools import product

import pytest

from cute_core.runtime.compiler import build
from cute_mla_decode import kernel_specs, sparse_kernel_specs
from cute_mla_decode.sizes import DTYPES
from support import sass
from support.formats import kernels_of_other_formats

pytestmark = pytest.mark.skipif(
    not sass.find_nvdisasm(), reason="needs Triton's or CUDA's nvdisasm"
)


def every_kernel():
    for dtype in DTYPES:
        for spec in kernel_specs("sm_90a", dtype=dtype)[:-2]:
            tight = spec.config.tile_m == 64 and dtype != "float16" and not spec.config.gathers
            name = f"{dtype}-{spec.config.tile_m}-gathers={spec.config.gathers}"
            name += "-invariant" * spec.config.invariant
            tight &= not spec.config.invariant
            yield pytest.param(spec, id=name, marks=() if tight else pytest.mark.full)
    for dtype, packed in product(DTYPES[:2], (False, True)):
        for spec in sparse_kernel_specs("sm_90a", dtype=dtype, packed=packed)[:-1]:
            name = f"sparse-{dtype}-{spec.config.tile_m}-{packed=}"
            yield pytest.param(spec, id=name, marks=pytest.mark.full)
    for name, spec in kernels_of_other_formats("sm_90a").items():
        yield pytest.param(spec, id=f"sm_90a-formats-{name}", marks=pytest.mark.full)


@pytest.mark.parametrize("spec", list(every_kernel()))
def test_main_loops_have_no_spills_and_asynchronous_products(tmp_path, spec):
    built = build(spec)
    (tmp_path / "kernel.cubin").write_bytes(built.cubin)
    code = sass.read(tmp_path / "kernel.cubin")
    # The assembler has been seen to repeat such a barrier, which hangs; the simulator cannot tell.
    assert sum(x.opcode.startswith("BAR.RED") for x in code) == built.ptx.count(b"bar.red")
    # The innermost loops that hold products are those of the score and the output groups.
    seen, rounds = set(), []
    for loop in sass.loops(code):
        products = {i for i in loop if code[i].opcode.startswith(("HGMMA", "QGMMA"))}
        if products - seen:
            seen |= products
            rounds.append(sass.usual_round(code, loop))
    assert len(rounds) == 2
    for opcodes in rounds:
        assert sass.count(opcodes, "STL", "LDL") == 0
        assert 2 * sass.count(opcodes, "WARPGROUP.DEPBAR") < sass.count(opcodes, "HGMMA", "QGMMA")
