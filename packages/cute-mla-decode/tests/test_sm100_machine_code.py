"""What the assembler made of the Blackwell kernels; a spill would cost speed in silence."""

from collections import Counter
from itertools import product

import pytest

from cute_core.runtime.compiler import build
from cute_mla_decode import kernel_specs, sparse_kernel_specs
from cute_mla_decode.sizes import DTYPES
from cute_mla_decode.spec import MlaSpec
from support import sass
from support.formats import kernels_of_other_formats

pytestmark = pytest.mark.skipif(
    not sass.find_nvdisasm(), reason="needs Triton's or CUDA's nvdisasm"
)


def every_kernel():
    specs = (spec for dtype in DTYPES for spec in kernel_specs("sm_100a", dtype=dtype))
    for spec in specs:
        if isinstance(spec, MlaSpec):
            usual = spec.config.dtype == "bfloat16" and not spec.config.gathers
            name = (
                f"sm_100a-{spec.config.dtype}-ctas={spec.config.ctas}-gathers={spec.config.gathers}"
            )
            name += "-invariant" * spec.config.invariant
            usual &= not spec.config.invariant
            yield pytest.param(spec, id=name, marks=() if usual else pytest.mark.full)
    for dtype, packed in product(DTYPES[:2], (False, True)):
        for spec in sparse_kernel_specs("sm_100a", dtype=dtype, packed=packed)[:-1]:
            name = f"sm_100a-sparse-{dtype}-ctas={spec.config.ctas}-{packed=}"
            yield pytest.param(spec, id=name, marks=pytest.mark.full)
    for name, spec in kernels_of_other_formats("sm_100a").items():
        yield pytest.param(spec, id=f"sm_100a-formats-{name}", marks=pytest.mark.full)


@pytest.mark.parametrize("spec", list(every_kernel()))
def test_no_spills(tmp_path, spec):
    (tmp_path / "kernel.cubin").write_bytes(build(spec).cubin)
    opcodes = Counter(x.opcode for x in sass.read(tmp_path / "kernel.cubin"))
    assert sass.count(opcodes, "UTCQMMA" if spec.config.key_element_bytes == 1 else "UTCHMMA") > 0
    assert sass.count(opcodes, "STL", "LDL") == 0
