"""Variants in the reference, against formulas written separately."""

import pytest
import torch

from cute_attention import attention, reference
from support.attention import int32
from support.variants import NAMES, check_latent, expected, make_case, run, sinks


@pytest.mark.parametrize("name", NAMES)
def test_the_reference(name):
    """With left padding, which positions do not count."""
    q, k, v = (torch.randn(2, n, h, 8, dtype=torch.float64) for n, h in ((5, 4), (9, 2), (9, 2)))
    case, options = make_case(name, 4, "cpu"), {"seqstart_k": int32([0, 5], q), "window": (6, 0)}
    (out, lse), sink = run(attention, case, q, k, v, sink=sinks(4, q), **options)
    exact = expected(case, q, [k[0], k[1, 5:]], [v[0], v[1, 5:]], 8**-0.5, left=6, sink=sink)
    torch.testing.assert_close(out.flatten(0, 1), exact[0])
    torch.testing.assert_close(lse if lse is None else lse.flatten(0, 1), exact[1])


@pytest.mark.one_arch
@pytest.mark.launches_nothing
@pytest.mark.parametrize("name", NAMES)
def test_the_latent_reference(target, name):
    check_latent(target, name, torch.bfloat16, 3, reference.mla_decode)
