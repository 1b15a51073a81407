"""Where there is a GPU, every correct snippet runs on it too, and must leave the same bits."""

import numpy as np
import pytest
from on_gpu import extents_of, read, run_on_gpu

from cute_core.runtime.gpus import device_count, get_device
from ptxsim import simulate
from ptxsim.forms import CHECKED_FORMS, format_forms, should_update
from ptxsim.program import load

GPU_ARCH = get_device(0).arch if device_count() else None


@pytest.fixture(scope="session")
def confirmed_forms(request):
    """The forms of simulated runs that agreed with the GPU."""
    forms = set()
    yield forms
    if should_update() and forms and not request.session.testsfailed:
        assert not hasattr(request.config, "workerinput"), "update the forms without pytest-xdist"
        (CHECKED_FORMS / f"hardware-{GPU_ARCH}.txt").write_text(format_forms(forms))


@pytest.fixture
def run(request, confirmed_forms):
    """Simulates a launch. `rtol` is for float32 results that a GPU only approximates."""

    def run(launch, rtol=None, **options):
        on_gpu = run_on_gpu(launch) if load(launch.ptx).kernel.target == GPU_ARCH else None
        report = simulate(launch, seed=request.config.getoption("--schedule"), **options)
        if on_gpu is not None:
            for simulated, real in zip(read(extents_of(launch)), on_gpu, strict=True):
                if rtol is None:
                    np.testing.assert_array_equal(simulated, real)
                else:
                    np.testing.assert_allclose(simulated.view("f4"), real.view("f4"), rtol=rtol)
            confirmed_forms.update(report.executed_forms)
        return report

    return run
