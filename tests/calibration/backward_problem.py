"""Inputs for a backward kernel of FlashAttention-4, its launch, and the float64 gradients."""

import numpy as np
from cute_launch import CuteKernel
from fa4_problem import KINDS, LIMITS, aligned

from ptxsim.numerics import narrow_bits, widen_bits

BLOCK = 128  # queries


class Problem:
    def __init__(self, case, folder):
        self.case, self.kind, self.scale = case, KINDS[case.dtype], case.dim**-0.5
        random = np.random.default_rng(0)
        inputs = [
            aligned(narrow_bits(random.standard_normal(shape, np.float32), self.kind))
            for tokens in (case.queries, case.keys, case.keys, case.queries)
            for shape in [(1, tokens, case.heads, case.dim)]
        ]
        lse, delta, self.expected = self._differentiate(*map(self._by_head, inputs))
        padding = [(0, 0), (0, 0), (0, -case.queries % BLOCK)]
        statistics = [
            aligned(np.pad(x[None], padding, constant_values=fill).astype(np.float32))
            for x, fill in ((lse * np.log2(np.e), np.inf), (delta, 0))
        ]
        self.sums = aligned(np.empty((1, case.heads, statistics[0].shape[2] * case.dim), "f4"))
        self.grad_k, self.grad_v = aligned(inputs[1]), aligned(inputs[2])
        kernel = CuteKernel(*((folder / f"{case}.{x}").read_text() for x in ("ptx", "mlir")))
        outputs = self.sums, self.grad_k, self.grad_v
        self.arguments = [*inputs, *statistics, *outputs, self.scale]
        self.launch = kernel.launch(self.arguments)

    def reset(self):
        self.sums.fill(0)
        self.grad_k.fill(0x7FFF)
        self.grad_v.fill(0x7FFF)

    def _by_head(self, bits):
        return widen_bits(bits[0], self.kind).astype(np.float64).swapaxes(0, 1)

    def _differentiate(self, q, k, v, grad_out):
        case, scores = self.case, self.scale * q @ k.mT
        if case.causal:
            visible = np.tri(case.queries, case.keys, case.keys - case.queries, bool)
            scores = np.where(visible, scores, -np.inf)
        lse = np.logaddexp.reduce(scores, axis=-1)
        weights = np.exp(scores - lse[..., None])
        delta = (weights @ v * grad_out).sum(-1)
        of_scores = self.scale * weights * (grad_out @ v.mT - delta[..., None])
        return lse, delta, (of_scores @ k, of_scores.mT @ q, weights.mT @ grad_out)

    def check(self):
        """In a block of sums, four channels of every query come before the next four."""
        case, norm = self.case, np.linalg.norm
        sums = self.sums.reshape(case.heads, -1, case.dim // 4, BLOCK, 4).swapaxes(2, 3)
        grad_q = self.scale * sums.reshape(case.heads, -1, case.dim)[:, : case.queries]
        found = grad_q, self._by_head(self.grad_k), self._by_head(self.grad_v)
        errors = [
            norm(x - exact) / norm(exact) for x, exact in zip(found, self.expected, strict=True)
        ]
        assert all(error <= LIMITS[case.dtype] for error in errors), errors
        return max(errors)
