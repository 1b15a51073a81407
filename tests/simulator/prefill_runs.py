"""The prefill kernel's launches, caught on their way to the simulator."""

import numpy as np

import cute_fmha_prefill
from cute_core.runtime.launch import hooked
from ptxsim.hook import SimulatedGpu


class RecordingGpu(SimulatedGpu):
    def run(self, launch, addresses):
        self.description, self.addresses = launch, addresses
        super().run(launch, addresses)

    def execute(self, launch):
        self.launch = launch
        super().execute(launch)


class PrefillRun:
    """A call with so few SMs that one CTA, or one pair, takes every tile."""

    def __init__(
        self, arch, dim, ragged=False, queries=(200, 60), keys=(400, 190), heads=2, causal=True
    ):
        generator = np.random.default_rng(0)

        def tensor(lengths, heads):
            leading = (sum(lengths),) if ragged else (1, lengths[0])
            return generator.standard_normal((*leading, heads, dim)).astype(np.float16)

        q, k, v = tensor(queries, heads), tensor(keys, 1), tensor(keys, 1)
        k[..., :64, :, :] *= 6  # the first keys come last, and make the kernel rescale its output
        self.out, self.counter = np.empty_like(q), np.zeros(1, np.int32)
        options = {"out": self.out, "causal": causal, "counter": self.counter}
        if ragged:
            options["cu_seqlens_q"] = np.cumsum([0, *queries], dtype=np.int32)
            options["cu_seqlens_k"] = np.cumsum([0, *keys], dtype=np.int32)
        self._alive = q, k, v, options
        self.gpu = RecordingGpu(arch, sm_count=2 if arch == "sm_100a" and not causal else 1)
        self.reset()
        with hooked(self.gpu):
            cute_fmha_prefill.attention(q, k, v, **options)
        self._expected = self.out.copy()
        assert np.isfinite(self._expected).all()

    def reset(self):
        self.out.fill(np.nan)
        self.counter.fill(0)

    def check(self):
        """The same call gives the same bits."""
        assert np.array_equal(self.out, self._expected)
