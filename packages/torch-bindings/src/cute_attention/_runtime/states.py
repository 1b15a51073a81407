"""What `merge_states` accepts, on any device."""

from typing import Any

from torch import Tensor

from cute_core.runtime import checks
from cute_core.runtime.checks import expect

from .describe import infos_of


def as_list(name: str, states: Any) -> list[Tensor]:
    """A stacked tensor as a list of that one; each tensor of a sequence as a stack of one."""
    if isinstance(states, Tensor):
        return [states]
    usable = isinstance(states, (list, tuple)) and all(isinstance(x, Tensor) for x in states)
    expect(usable, name, "be a tensor or a list of tensors", type(states).__name__, TypeError)
    return [x[None] for x in states]


def check_states(outs: list[Tensor], lses: list[Tensor], out: Tensor | None) -> None:
    """`outs` and `lses` come from `as_list`."""
    expect(bool(outs) and outs[0].dim() > 1, "outs", "hold states with a last axis", "none")
    expect(len(outs[0]) > 0, "outs", "hold at least one state", 0)
    names = ["outs"] * len(outs) + ["lses"] * len(lses)
    *_, merged = infos_of([*names, "out"], [*outs, *lses, out], names)
    first, shapes = outs[0], [tuple(x.shape) for x in outs]
    expect(first.is_floating_point(), "outs", "have a floating dtype", first.dtype, TypeError)
    dtypes = [x.dtype for x in outs]
    expect(len(set(dtypes)) == 1, "outs", "be of one dtype", dtypes, TypeError)
    expect(len(set(shapes)) == 1, "outs", "be of one shape", [shape[1:] for shape in shapes])
    forms = f"{len(outs)} and {len(lses)} tensors"
    expect(
        len(outs) == len(lses), "outs and lses", "be both stacked, or lists of one length", forms
    )
    wanted, got = [shape[:-1] for shape in shapes], [tuple(x.shape) for x in lses]
    expect(got == wanted, "lses", f"be like outs without the last axis, {wanted}", got)
    if merged is not None:
        checks.check_output("out", merged, shapes[0][1:])
