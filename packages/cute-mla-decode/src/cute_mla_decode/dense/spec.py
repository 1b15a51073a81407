"""The dense latent kernels, as the cache knows them."""

from itertools import product

from cute_core import Record
from cute_core.attention.variants import Variants
from cute_core.attention.variants.arguments import example
from cute_core.attention.variants.binding import programs_of
from cute_core.runtime.spec import Spec
from cute_core.runtime.tensors import TensorInfo

from ..cache_formats import USUAL_FORMAT, CacheFormat, format_named
from ..heuristics import ROW_CLASSES, choose_config
from ..sizes import FP8
from ..spec import MlaSpec
from .operation import MlaDecode
from .params_builder import make_params, normalised


class MlaDense(MlaSpec):
    def example(self) -> Record:
        config = self.config
        x = TensorInfo.contiguous((1, 1, 1, config.cache_format.key), config.dtype)
        cache = x._replace(dtype=FP8) if config.key_element_bytes == 1 else x
        call = MlaDecode(q=x, kv_cache=cache, out=x, variant=example(config.variant))
        return make_params(config, normalised(call, config.cache_format), usual_rows=1, sm_count=2)


def kernel_spec(
    arch: str,
    dtype: str,
    rows: int,
    gathers: bool,
    variant: str = "",
    invariant: bool = False,
    cache_format: CacheFormat = USUAL_FORMAT,
) -> MlaDense:
    """For requests of up to so many `rows`. Threads gather the keys of pages too small for TMA."""
    config = choose_config(arch, dtype, rows, gathers, variant, cache_format)
    return MlaDense(arch, config.invariant_form() if invariant else config)


def kernel_specs(
    arch: str, *, dtype: str, variant: Variants | None = None, kv_format: str = USUAL_FORMAT.name
) -> list[Spec]:
    """Every kernel that calls with this dtype, variant and format of cache can need."""
    choices = product(ROW_CLASSES, (False, True), programs_of(variant), (False, True))
    cache_format = format_named(kv_format)
    specs = [kernel_spec(arch, dtype, *choice, cache_format=cache_format) for choice in choices]
    return list(dict.fromkeys([*specs, *(spec.combine for spec in specs)]))
