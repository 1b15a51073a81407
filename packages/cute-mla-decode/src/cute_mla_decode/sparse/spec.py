"""The sparse latent kernels, as the cache knows them."""

from itertools import product

from cute_core import Record
from cute_core.runtime.spec import Spec
from cute_core.runtime.tensors import TensorInfo

from ..cache_formats import USUAL_FORMAT, CacheFormat, format_named
from ..heuristics import ROW_CLASSES, choose_config
from ..spec import MlaSpec
from .operation import SparseMla
from .params_builder import make_params


class MlaSparse(MlaSpec):
    def example(self) -> Record:
        x = TensorInfo.contiguous((1, 1, self.config.cache_format.key), self.config.dtype)
        indices = TensorInfo.contiguous((1, 1), "int32")
        call = SparseMla(q=x, kv=x, indices=indices, extra_kv=x, extra_indices=indices, out=x)
        return make_params(self.config, call, sm_count=2)


def kernel_spec(
    arch: str,
    dtype: str,
    heads: int,
    cache_format: CacheFormat,
    extra_format: CacheFormat | None = None,
    *,
    max_score: bool = False,
) -> MlaSparse:
    config = choose_config(arch, dtype, heads, gathers=True, cache_format=cache_format)
    config = config.sparse_form(extra_format)
    return MlaSparse(arch, config.max_score_form() if max_score else config)


def sparse_kernel_specs(
    arch: str,
    *,
    dtype: str,
    packed: bool = False,
    kv_format: str | None = None,
    extra_format: str | None = None,
) -> list[Spec]:
    """Every kernel that `sparse_mla` can need for this query dtype, over one format of cache.

    Without `kv_format`, that is "v32" if `packed`, else "512+64". `extra_format` is that of a
    second cache, if there is one.
    """
    cache_format = format_named(kv_format or ("v32" if packed else USUAL_FORMAT.name))
    extra = format_named(extra_format, "extra_format") if extra_format else None
    choices = product((False, True), ROW_CLASSES)
    specs = [
        kernel_spec(arch, dtype, heads, cache_format, extra, max_score=max_score)
        for max_score, heads in choices
    ]
    return [*dict.fromkeys(specs), specs[0].combine]
