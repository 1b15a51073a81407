"""The warp that issues `S.T = K @ Q.T`, from each piece of K as it reaches tensor memory."""

from cutlass import cute

from cute_core.device.sm100.tcgen05 import LANES, fence_after_sync
from cute_core.device.tma import CHUNK
from cute_core.fast_math import divide
from cute_core.ptx import Value

from ...cache_formats import CacheFormat
from .config import CHUNK_BYTES, ROWS, MlaSm100
from .qk import Qk
from .quantised_keys import Piece, stages_of
from .worker import TensorWorker


def pieces_in_order(config: MlaSm100, cache_format: CacheFormat, group: int) -> list[Piece]:
    """Those of a loading group. A rotary one is first, as it need not wait for a stage of V."""
    return [piece for stage in stages_of(config, cache_format, group)[::-1] for piece in stage]


def key_item(config: MlaSm100, step: Value, index: int, group: int) -> Value:
    """A piece's item in `keys`, where the groups take turns."""
    pieces = len(pieces_in_order(config, config.cache_format, group))
    return (step * pieces + index) * config.key_shares + group


def key_columns(worker: TensorWorker, item: Value) -> Value:
    stage = divide(item, worker.keys.place.stages)[1]
    return worker.tmem + worker.config.warp_layout.column("keys", stage)


class SwappedQk(Qk):
    def run(self) -> None:
        self.work(relays=False)

    def issue_qk(self, tile_idx: Value, step: Value) -> None:
        config, cores = self.config, self.cores().replace(rows=LANES)
        shares = [pieces_in_order(config, config.cache_format, x) for x in range(config.key_shares)]
        self.scores.acquire(step)
        for index, pieces in enumerate(zip(*shares, strict=True)):
            for group, (channels, _) in enumerate(pieces):
                item, is_first = key_item(config, step, index, group), index == group == 0
                self.wait_loaded(self.keys, item, gathered=is_first)  # that fence is for Q
                fence_after_sync()
                chunk, column = divmod(channels.start, CHUNK)
                q = self._shared_queries(0, step) + chunk * CHUNK_BYTES + 2 * column
                operands = self.column("scores"), key_columns(self, item), q
                cores.mma_ts_nt(*operands, ROWS, len(channels), accumulate=not is_first)
                cores.commit(self.keys.free(item))
        cute.arch.fence_proxy("async.shared", space="cta")  # for V
