"""The kernel that merges partial attention results, *states*, by their LSE.

It runs one job, or a list of jobs that the kernel before it in the stream has written.
"""

from ...device.rows import Rows
from ...fast_math import Divisor
from ...record import Address, Record
from ..variants.arguments import ANY_PLACE, Arguments, Place

DTYPES = ("bfloat16", "float16", "float32")
THREADS = 256
CHANNELS = 8  # that a thread merges at a time
TASK_BYTES = 64
_CTAS_PER_SM = 8


class CombineTask(Record):
    """Consecutive rows of one request; row `r` is token `r // heads`, head `r % heads`.

    A listed job stands once for each of its states, and each entry does that share of the rows.
    So the work is even, however unevenly requests were split.
    """

    states: int  # 0 for an empty entry
    share: int
    first_origin: int  # added to the head in the first state
    rest_origin: int  # and in the others
    batch: int
    token: int  # the request's first in the output
    row: int
    rows: int
    head: int  # added to the head in the output
    place: Place | None = None  # for a variant's hooks; its origin is the position of token 0


#: With a list of jobs, what the kernel runs through while it waits; it reaches every loop.
WARM_UP_TASK = CombineTask(8, 0, 0, 0, 0, 0, 0, 0, 0)


class Result(Record):
    out: Rows
    lse: Rows
    lse_words: int = 1  # 2 where each LSE is followed by its residual; see `lse.Lse`


class CombineParams(Record):
    first: Result
    rest: Result  # state `i` is its batch `i - 1`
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
