"""Functions made from text, for the path of an eager call.

Python takes several times as long to loop over a call's tensors as to name them one by one.
"""

from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any


@lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<unrolled>", "eval")


def unrolled(parameters: str, expression: str, **names: Any) -> Callable[..., Any]:
    """`lambda parameters: expression`, which may use `names`."""
    return eval(_compiled(f"lambda {parameters}: {expression}"), names)
