"""The decode kernel: one CTA on each SM, whose warps all do the same.

A *team* of 1 to 8 warps takes one KV head over a range of the stream-K line. Adjacent teams take
the other heads over the same range, so together they read whole pages. With more than `tile_m`
rows, they also take a *row tile* each, and share the keys through L2. For each KV split:

    find it                           cute_schedulers/proportional_search.py
    start to load Q, K and V          load.py; each warp has stages of its own
    for each of the warp's key blocks:        attend.py, mma.py
        S.T = K @ Q.T; reload that stage of K
        P = exp(S - row_max)
        O.T += V.T @ P.T; reload that stage of V
    merge the warps' results, and the teams' if this one ends last     merge.py
    write the output                  epilogue.py
"""

from cutlass import Int32, cute

from cute_core.device import gather
from cute_core.fast_math import select
from cute_core.ptx import Value, asm
from cute_schedulers import proportional_search
from cute_schedulers.proportional import KvSplit
from cute_schedulers.proportional_search import Search

from ..config import DecodeConfig
from ..params import Params
from .attend import Attend
from .epilogue import clear_margins
from .merge import Level, Merger
from .worker import Worker


@cute.jit
def run(config: DecodeConfig, params: Params) -> None:
    params.line.queries.prefetch(cute.arch.thread_idx()[0])
    params.line.keys.requests.prefetch(cute.arch.thread_idx()[0])
    asm("griddepcontrol.launch_dependents;")
    params.pages.prefetch(params.line.keys.requests.batch)
    params.sink.prefetch(params.kv_heads.value * params.pack.value)
    warp = cute.arch.warp_idx()
    team = (_spread_cta() * config.warps + warp) >> params.team_log2
    own = Worker.of(config, params, team, warp)
    search = proportional_search.begin(params.line, own.worker, own.scratch, config.warps)
    while search.active:
        search, split = search.next(params.line, own.worker)
        if split.valid:
            search = _run_split(own, search, split)
            if search.active:
                own.sync_team()  # the next loads overwrite what the merge has read
    clear_margins(config, params)


def _spread_cta() -> Value:
    """The even CTAs come first. Equal requests may need only half, and neighbours share a link."""
    cta = cute.arch.block_idx()[0]
    return (cta >> 1) + (cta & 1) * ((cute.arch.grid_dim()[0] + 1) >> 1)


def _run_split(own: Worker, search: Search, split: KvSplit) -> Search:
    """Returns the `search`, which waits in shared memory meanwhile."""
    params = own.params
    own = own.after(split.index)
    tile = params.tile(split, own.kv_head, own.config)
    tile = tile.replace(stop=select(own.first_row < tile.used * params.pack.value, tile.stop, 0))
    is_only_reader = split.queries.capacity <= params.line.tile_tokens.value
    is_only_reader &= params.row_tiles.value == 1
    attend = Attend(**vars(own), tile=tile, policy=gather.streaming(is_only_reader))
    ahead, missing = attend.fill()

    scale: Value = params.scale
    v_descale = None
    if params.descales is not None:
        of_scores, v_descale = params.descales.read(tile.request, own.kv_head, tile.blocks.end > 0)
        scale *= of_scores
    level = Level(own.worker - split.index, split.index, split.count, step=Int32(1))
    Merger(**vars(own), tile=tile, v_descale=v_descale).prefetch(level)
    later = search, level, tile.replace(keys=None, blocks=None)
    own.park(later)
    softmax, out, missing = attend.run(ahead, missing | params.overflows(tile), scale)

    search, level, tile = own.unpark(later)
    merger = Merger(**vars(own.after(level.index)), tile=tile, v_descale=v_descale)
    merger.leave_own(softmax, out, missing)
    merger.run(level)
    return search
