"""A call's shape, the slice of it that is simulated, and the bound that follows for the whole."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from cute_mla_decode.cache_formats import CACHE_FORMATS
from ptxsim import Work, nominal_cycles
from ptxsim.rates import Cycles, Rates

SMS = 2  # simulated: the fewest that hold a CTA pair
LATENT, ROTARY = 512, 64
_TERMS = 4


@dataclass(frozen=True)
class Problem:
    kind: Literal["forward", "backward", "mla", "sparse", "paged logits", "ragged logits"]
    requests: int
    queries: int  # of each request
    keys: int  # of each request; in a sparse problem, each of its tokens selects them all
    heads: int
    kv_heads: int = 1
    dims: tuple[int, int] = (128, 128)
    causal: bool = True
    fp8: bool = False
    page: int | None = None
    quantised: str | None = None  # the format of a latent cache, under a bf16 query

    @property
    def scores(self) -> int:
        masked = self.queries * (self.queries - 1) // 2 if self.causal else 0
        return self.requests * self.heads * (self.queries * self.keys - masked)

    @property
    def flops(self) -> int:
        """Masked scores and padding do not count."""
        qk, v = self.dims
        return 2 * self.scores * (3 * qk + 2 * v if self.kind == "backward" else qk + v)

    @property
    def kv_bytes(self) -> int:
        if self.kind.endswith("logits"):
            each = self.dims[0] + 4  # and a scale
        elif self.quantised:
            each = CACHE_FORMATS[self.quantised].width
        else:
            channels = self.dims[0] if self.kind in ("mla", "sparse") else sum(self.dims)
            each = channels * (1 if self.fp8 else 2)
        return self.requests * self.keys * self.kv_heads * each


class Bound(NamedTuple):
    units: Cycles  # for how long each is busy, in microseconds
    terms: dict[str, float]  # the largest parts of the busiest unit's time

    @property
    def microseconds(self) -> float:
        return self.units.bound

    @property
    def limit(self) -> str:
        return self.units.limit


def microseconds(cycles: float, rates: Rates) -> float:
    """Of one SM's `cycles`, spread evenly over the GPU."""
    return cycles / rates.sms / rates.hertz * 1e6


def _terms(work: Work, unit: str, rates: Rates) -> Counter[str]:
    """The unit's cycles by kind of access, or by instruction."""
    field = {"shared": "shared_wavefronts", "issue": "instructions", "special": "special_results"}
    terms: Counter[str] = Counter()
    if unit in field:
        for name, count in getattr(work, field[unit]).items():
            alone = Work(**{field[unit]: Counter({name: count})})
            terms[name] = nominal_cycles(alone, rates).bound
    return terms


class Case(NamedTuple):
    whole: Problem
    part: Problem  # fewer requests, heads or, without a mask, tokens; never fewer keys

    def bound(self, work: Work, rates: Rates) -> Bound:
        """Of the whole problem on a whole GPU, from the `work` of its part.

        The SMs are taken to share the work evenly: how two share a slice says nothing of 148.
        """
        whole, part = self
        done = work.tensor_flops.total()
        assert done >= part.flops, f"{done} FLOPs cannot have solved {part}"
        assert work.dram_bytes_read >= part.kv_bytes, f"some keys of {part} were not read"
        times = whole.scores / part.scores
        # More tokens of a request read the same keys, and the last writes may stay in L2.
        read = times * (work.dram_bytes_read - part.kv_bytes) + whole.kv_bytes
        evicted = max(0, times * work.dram_bytes_written - rates.l2_bytes)
        units = Cycles(*(microseconds(times * x, rates) for x in nominal_cycles(work, rates)))
        units = units._replace(memory=(read + evicted) / rates.dram_bytes_per_second * 1e6)
        largest = _terms(work, units.limit, rates).most_common(_TERMS)
        return Bound(units, {name: microseconds(times * x, rates) for name, x in largest})


def sliced(whole: Problem, **part: int) -> Case:
    return Case(whole, replace(whole, **part))
