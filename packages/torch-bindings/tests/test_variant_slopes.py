"""Every rule that differentiates a variant, against autograd through the same program."""

import pytest
import torch

from cute_attention import Variant, where
from cute_attention.reference._variant import Hooks
from cute_core.attention.variants.binding import bind
from cute_core.attention.variants.derivative import with_slope

FORMULAS = {
    "arithmetic": lambda s, x: (2 - s) * (s + x) * -s / (s * s + 1) - 3 / (s + 9) + s / x,
    "powers": lambda s, x: s**3 + s.abs() ** x + x**s + (s.abs() + 1) ** s + s.abs() ** (0 * x),
    "exponentials": lambda s, x: s.exp() + (x * s).exp2() + s.logaddexp(2 * s - x),
    "logarithms": lambda s, x: s.abs().log() + (s * s + x).log2(),
    "saturating": lambda s, x: s.tanh() * (x * s).sigmoid(),
    "roots": lambda s, x: s.abs().sqrt() + (s + 9).rsqrt(),
    "choices": lambda s, x: s.clamp(-1, x) + s.relu() + s.minimum(s * s) + where(s > 0, 2 * s, x),
    "steps": lambda s, x: s.floor() * s + s // x + s % x + s.int() + (s > 0) * s,
    "constant": lambda s, x: x,
}


class Formula(Variant):
    def __init__(self, formula):
        self.formula, self.number = formula, 1.7

    def score(self, score, at):
        return self.formula(score, self.number)


def value_and_slope(variant, scores):
    bound = bind(variant, None)[0]
    hooks = Hooks(bound._replace(program=with_slope(bound.program)), scores)
    return [hooks.run(name, score=scores) for name in ("score", "slope")]


@pytest.mark.parametrize("name", FORMULAS)
def test_slopes_match_autograd(name):
    scores = torch.linspace(-3.03, 3.1, 50, dtype=torch.float64, requires_grad=True)
    values = Hooks(bind(variant := Formula(FORMULAS[name]), None)[0], scores).run(
        "score", score=scores
    )
    (slopes,) = torch.autograd.grad((values + 0 * scores).sum(), scores)
    torch.testing.assert_close(value_and_slope(variant, scores), [values, slopes])


def test_the_branch_not_taken_may_be_nan():
    variant = Formula(lambda s, x: where(s > 0, s.sqrt(), s))
    assert value_and_slope(variant, torch.tensor([-4.0, 4.0]))[1].tolist() == [1, 0.25]
