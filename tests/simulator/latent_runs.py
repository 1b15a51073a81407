"""The latent attention kernel's launches, caught on their way to the simulator."""

import numpy as np
from prefill_runs import RecordingGpu
from ptx_snippets import aligned

import cute_mla_decode
from cute_core.runtime.launch import hooked


class _FirstLaunchOnly(RecordingGpu):
    def run(self, launch, addresses):
        if not self.reports:  # nothing is split, so the combine kernel would have no job
            super().run(launch, addresses)


class LatentRun:
    """A call with so few SMs that one CTA, or one pair, takes every tile."""

    def __init__(self, arch, heads, page, lengths):
        generator, width = np.random.default_rng(0), -(-max(lengths) // page)
        q = generator.standard_normal((len(lengths), 1, heads, 576)).astype(np.float16)
        cache = generator.standard_normal((width * page, 576)).astype(np.float16)
        cache[:64] *= 6  # the first keys come last, and make the kernel rescale its output
        table = np.tile(np.arange(width, dtype=np.int32), (len(lengths), 1))
        inputs = q, cache.reshape(width, page, 576), table, np.array(lengths, np.int32)
        self._alive = list(map(aligned, inputs))
        self.out = aligned(np.empty((*q.shape[:-1], 512), np.float16))
        self.gpu = _FirstLaunchOnly(arch, sm_count=2 if arch == "sm_100a" and heads > 64 else 1)
        self.reset()
        with hooked(self.gpu):
            self._workspace = aligned(np.zeros(1 << 20, np.uint8))
            cute_mla_decode.mla_decode(*self._alive, out=self.out, workspace=self._workspace)
        self._expected = self.out.copy()
        assert np.isfinite(self._expected).all()

    def reset(self):
        self.out.fill(np.nan)

    def check(self):
        """The same call gives the same bits."""
        assert np.array_equal(self.out, self._expected)
