"""An operation's arguments, as a registered op takes them: flat, and in the declared order."""

from collections.abc import Mapping
from typing import Any

from cute_core.attention.mask import UNBOUNDED
from cute_core.attention.variants.binding import PLAIN, Bound
from cute_core.operation import Operation
from cute_core.operation.arguments import Option
from cute_core.runtime.unrolled import dict_of, unrolled

#: For each kind of option, the op's arguments. `{}` is the option's name.
_SPELLINGS = {
    "flag": ["bool {}"],
    "scale": ["float? {}"],
    "factor": ["float {}"],
    "window": ["SymInt? window_left", "SymInt? window_right"],
    "variant": ["str variant", "float[] floats", "SymInt[] ints", "Tensor[] tables"],
}
_WINDOW = "None if window_left is window_right is None else (window_left, window_right)"


class Schema:
    """An op returns every result, empty if it is not wanted; but one that writes `out`, not that.

    Only the op without `out` has a backward pass, and so the options that are for autograd.
    """

    def __init__(self, operation: type[Operation], writes_out: bool) -> None:
        spelled = []
        for name, argument in operation.declared.items():
            if not isinstance(argument, Option):
                if argument.role == "input":
                    spelled += [f"Tensor{'' if argument.required else '?'} {name}"]
                elif name == "out" and writes_out:
                    spelled += ["Tensor(a!) out"]
            elif not argument.for_autograd:
                spelled += [text.format(name) for text in _SPELLINGS[argument.kind]]
            elif not writes_out:
                spelled += [f"bool {name}=False"]
        self.names = tuple(text.split()[-1].partition("=")[0] for text in spelled)
        #: From the op's arguments to (tensors, options, variant). It runs on every compiled call.
        self.unflatten = unrolled(
            ", ".join(text.split()[-1] for text in spelled),
            f"({dict_of(name for name in self.names if name in operation.tensors)}, "
            f"{dict_of(operation.options).replace(': window', ': ' + _WINDOW)}, "
            "Bound(variant, (*floats,), (*ints,), (*tables,)) if variant else PLAIN)",
            **dict.fromkeys((*operation.options, "variant"), False),  # unless it takes them
            Bound=Bound,
            PLAIN=PLAIN,
        )
        self.returns = tuple(name for name in operation.result_names if name not in self.names)
        returns = ", ".join(["Tensor"] * len(self.returns))
        self.text = f"({', '.join(spelled)}) -> " + (f"({returns})" if "," in returns else returns)

    def flatten(
        self, tensors: Mapping[str, Any], options: Mapping[str, Any], variant: Bound
    ) -> list[Any]:
        left, right = options.get("window") or (None, None)
        flat = {
            **tensors,
            **options,
            "window_left": None if left is None else min(left, UNBOUNDED),
            "window_right": None if right is None else min(right, UNBOUNDED),
            "variant": variant.program,
            "floats": list(variant.floats),
            "ints": list(variant.ints),
            "tables": list(variant.tensors),
        }
        return [flat[name] for name in self.names]
