"""Keeps DRAM busy for the microseconds in which a serving CTA works out its first tile.

Nothing here affects a result. Keys stream through L2 without displacing what is prefetched, so any
that some CTA will need are worth having. Each CTA takes a few, from its own place in the batch.
"""

from cutlass import Float32, Int32, cute

from cute_core.fast_math import divide, minimum
from cute_core.ptx import Value, asm
from cute_core.tensors import element_bytes

from .params import Params
from .spec import PrefillSpec


@cute.jit
def prefetch_keys(spec: PrefillSpec, params: Params, thread: Value) -> None:
    if thread < params.scheduler.head_start_rows:
        _prefetch_row(spec, params, thread)


def _prefetch_row(spec: PrefillSpec, params: Params, row: Value) -> None:
    serving, cta, ctas = params.scheduler, cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    request, within = divide(cta * params.queries.batch, ctas)
    keys, lead = params.keys.read(request, params.queries.read(request))
    share = Float32(minimum(within + params.queries.batch, ctas)) * cute.arch.rcp_approx(
        Float32(ctas)
    )
    back, head = divide(row, params.packs.divide(serving.line.pack)[0])
    key = minimum(Int32(share * keys.length + 1), keys.length) - 1 - back
    page = serving.pages.find(keys.batch, keys.offset + key, key >= lead, keys.batch)
    token, exists = serving.pages.token(keys.offset + key), (key >= lead) & serving.pages.has(page)
    for rows, dim in zip(serving.head_start, (serving.key_dim, params.value_dim), strict=True):
        address, size = rows.address(page, token, head), dim * element_bytes(spec.kv_dtype)
        if "lines" in spec.tune:
            for i in range(0, spec.qk_dim * element_bytes(spec.kv_dtype), 128):
                asm("prefetch.global.L2 [$0];", address + i, when=exists & (i < size))
        else:
            asm("cp.async.bulk.prefetch.L2.global [$0], $1;", address, size, when=exists)
