"""The class that users subclass."""

from collections.abc import Sequence
from typing import Any, TypeAlias


class Variant:
    """A change to attention. Override any of the hooks; each sees one element at a time.

    The object's ints, floats and tensors are arguments of the kernel, so new values never compile.
    Everything else that a hook uses is part of its code.

    A hook's `at` has `request`, `head`, `query`, `seqlen_q` and `seqlen_k`. `query` is a position
    among the keys: the last query is at the last key.
    """

    def score(self, score: Any, at: Any) -> Any:
        """The new value of a scaled score, for key `at.key`. A masked one stays masked."""
        return score

    def mask(self, at: Any) -> Any:
        """Whether the query sees key `at.key`, provided that `causal` and `window` let it."""
        return True

    def weight(self, score: Any, at: Any) -> Any:
        """The weight of key `at.key`, in place of softmax. Nothing normalises it."""
        raise NotImplementedError

    def statistics(self, lse: Any, at: Any) -> Any:
        """The natural log of what to divide the row by, given that of its sum over all keys."""
        return lse

    def output(self, value: Any, at: Any) -> Any:
        """The new value of channel `at.channel`. A row whose weights are all zero stays zero."""
        return value

    def check(self, heads: int) -> None:
        """Raise if this object does not suit a call with so many query heads. It is not traced."""


#: Several variants apply in turn.
Variants: TypeAlias = Variant | Sequence[Variant]
