"""The simulator puts a thread's registers where CuTe DSL's layouts say that they go."""

import numpy as np
import pytest
from fa4_problem import aligned
from fa4_repair import with_tcgen05_fences
from layout_cases import COLUMNS, LAYOUT_CASES, ROWS

from ptxsim import Launch, simulate
from ptxsim.forms import CHECKED_FORMS, format_forms, should_update


def checked(case, folder):
    """The forms of a run whose result was right. No two values are equal."""
    values = aligned(np.arange(ROWS * COLUMNS, dtype=np.float32).reshape(ROWS, COLUMNS))
    out = aligned(np.full_like(values, np.nan))
    ptx = (folder / f"{case}.ptx").read_text()
    launch = Launch(ptx, [values, out], block=(128, 1, 1), shared_bytes=1024)
    report = simulate(with_tcgen05_fences(launch))
    np.testing.assert_array_equal(out, values)
    return report.executed_forms


@pytest.mark.parametrize("case", LAYOUT_CASES, ids=str)
def test_values_come_back_in_their_places(layout_kernels, case):
    assert checked(case, layout_kernels) >= {
        f"tcgen05.st.sync.aligned.{case.store}.b32",
        f"tcgen05.ld.sync.aligned.{case.load}.b32",
    }


def test_the_list_of_checked_forms_is_what_these_runs_executed(layout_kernels):
    text = format_forms(form for case in LAYOUT_CASES for form in checked(case, layout_kernels))
    listing = CHECKED_FORMS / "layouts.txt"
    if should_update():
        listing.write_text(text)
    assert listing.read_text() == text, "run again with UPDATE_CHECKED_FORMS=1"
