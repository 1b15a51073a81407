"""What the combine kernel is given. It merges partial results by their LSE.

It runs one task, or a list of tasks that the kernel before it in the stream has written.
"""

from collections.abc import Mapping

from ...device.rows import Rows
from ...fast_math import Divisor
from ...record import Address, Record
from ...runtime.spec import Pointer
from ...runtime.tensors import TensorInfo
from ..variants.arguments import ANY_PLACE, Arguments, Place

DTYPES = ("bfloat16", "float16", "float32")
THREADS = 256
CHANNELS = 8  # that a thread merges at a time
TASK_BYTES = 64

#: The first partial result and the others are tensors of their own, as `merge_states` may get two.
PARTIAL_OUT, PARTIAL_LSE = Pointer("partial_out"), Pointer("partial_lse")
MORE_OUT, MORE_LSE = Pointer("more_out"), Pointer("more_lse")
OUT, LSE, TASKS = Pointer("out"), Pointer("lse"), Pointer("tasks")


class CombineTask(Record):
    """Consecutive rows of one request; row `r` is token `r // heads`, head `r % heads`.

    A listed task stands once for each of its partial results, and each entry does its part of the
    rows. So the work is even, however unevenly requests were split.
    """

    partials: int  # 0 for an empty entry
    partial_index: int  # which of the task's entries this is
    first_origin: int  # added to the head in the first partial result
    rest_origin: int  # and in the others
    batch: int
    token: int  # the request's first in the output
    row: int
    rows: int
    head: int  # added to the head in the output
    place: Place | None = None  # for a variant's hooks; its origin is the position of token 0


#: With a list of tasks, what the kernel runs through while it waits; it reaches every loop.
WARM_UP_TASK = CombineTask(8, 0, 0, 0, 0, 0, 0, 0, 0)


class Result(Record):
    """An attention output with its LSE: a partial one, or the final."""

    out: Rows
    lse: Rows
    lse_words: int = 1  # 2 where each LSE is followed by its residual; see `lse.Lse`


class CombineParams(Record):
    first: Result
    rest: Result  # partial result `i` is its batch `i - 1`
    merged: Result  # its LSE may be absent
    tasks: Address  # absent for `task` alone
    task: CombineTask
    entries: int  # of the list; a CTA takes one from each half, as one half is often empty
    spread: Divisor  # CTAs that share an entry
    heads: Divisor
    groups: Divisor  # of `CHANNELS` in a row
    variant: Arguments | None = None

    def with_variant(self, variant: Arguments | None) -> "CombineParams":
        if variant is None or not variant.program.changes_merging:
            return self
        return self.replace(variant=variant, task=self.task.replace(place=ANY_PLACE))


def single_task(tensors: Mapping[str, TensorInfo], most_ctas: int) -> tuple[int, CombineParams]:
    """The grid and the parameters that merge all rows of these (partials, tokens, heads, ...)."""

    def result(out: Pointer, lse: Pointer) -> Result:
        return Result(Rows.of(out, tensors[out.name]), Rows.of(lse, tensors[lse.name]))

    _, tokens, heads, channels = tensors[PARTIAL_OUT.name].shape
    task = WARM_UP_TASK.replace(partials=1 + tensors[MORE_OUT.name].shape[0], rows=tokens * heads)
    groups = channels // CHANNELS
    grid = min(-(-task.rows * groups // THREADS), most_ctas)
    return grid, CombineParams(
        first=result(PARTIAL_OUT, PARTIAL_LSE),
        rest=result(MORE_OUT, MORE_LSE),
        merged=result(OUT, LSE),
        tasks=TASKS,
        task=task,
        entries=0,
        spread=Divisor.of(max(grid, 1)),
        heads=Divisor.of(max(heads, 1)),
        groups=Divisor.of(max(groups, 1)),
    )
