"""What the dense and the sparse operation share: the checks of widths, formats and descales."""

import math
from typing import Any

from cute_core.operation.arguments import Option, tensor
from cute_core.runtime.checks import check_dtype, expect
from cute_core.runtime.tensors import TensorInfo

from .cache_formats import CACHE_FORMATS, WIDTHS, CacheFormat, format_named
from .sizes import FP8, FP8_CACHES

KV_FORMAT: Any = Option("name", None, lambda name, value: format_named(value, name).name)


def check_one_element(name: str, x: TensorInfo, call: Any) -> None:
    expect(math.prod(x.shape) == 1, name, "have one element", f"shape {x.shape}")


ROTARY_DESCALE: Any = tensor(
    dtype="float32", check=check_one_element, second_of="kv_descale", label="kv_descale[1]"
)


def _one_of(items: Any) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} or {last}" if others else last


def latent_width(q: TensorInfo) -> int:
    """Of a whole query, or of the first of a pair."""
    return next(
        (latent for latent, rotary in WIDTHS if latent + rotary == q.shape[-1]), q.shape[-1]
    )


def _describe(first: TensorInfo, rotary: TensorInfo | None) -> Any:
    return first.shape if rotary is None else f"{first.shape} and {rotary.shape}"


def _has_widths(first: TensorInfo, rotary: TensorInfo | None, widths: tuple[int, int]) -> bool:
    if rotary is None:
        return first.shape[-1] == sum(widths)
    return first.shape[-1] == widths[0] and rotary.shape == (*first.shape[:-1], widths[1])


def _check_pair_dtype(name: str, first: TensorInfo, rotary: TensorInfo | None) -> None:
    if rotary is not None:
        got = f"{first.dtype} and {rotary.dtype}"
        expect(first.dtype == rotary.dtype, name, "be a pair of one dtype", got, TypeError)


def query_widths(q: TensorInfo, rotary: TensorInfo | None) -> tuple[int, int]:
    """One of the `WIDTHS`."""
    found = [widths for widths in WIDTHS if _has_widths(q, rotary, widths)]
    pairs = _one_of("{} + {}".format(*widths) for widths in WIDTHS)
    wanted = f"be {_one_of(map(sum, WIDTHS))} wide, or a pair that is {pairs} wide"
    expect(bool(found), "q", f"{wanted} and else of one shape", _describe(q, rotary))
    _check_pair_dtype("q", q, rotary)
    return found[0]


def find_format(
    call: Any, name: str, cache: TensorInfo, rotary: TensorInfo | None, named: str | None
) -> CacheFormat:
    """The one format that fits the query, the cache called `name`, and any `kv_format`."""
    q, widths = call.q, query_widths(call.q, call.q_rotary)
    rows = [x for x in CACHE_FORMATS.values() if (x.latent, x.rotary) == widths]
    packed = [x for x in rows if x.is_packed and q.element_bytes > 1]
    if _has_widths(cache, rotary, widths):
        _check_pair_dtype(name, cache, rotary)
        takes_fp8 = q.element_bytes > 1 or q.dtype == FP8
        dtypes = list(dict.fromkeys((q.dtype, *(FP8_CACHES if takes_fp8 else ()))))
        check_dtype(name, cache.dtype, dtypes, f", as q is {q.dtype}")
        converts = cache.element_bytes < q.element_bytes
        if converts and named is None:  # bare bytes may be a slice of packed keys
            check_dtype(name, cache.dtype, [q.dtype, FP8], ", unless kv_format names its bytes")
        found = [x for x in rows if not x.is_packed and x.is_quantised == converts]
    else:
        found = [x for x in packed if rotary is None and x.width == cache.shape[-1]]
        wanted = "be {} wide like q, or a pair that is {} and {} wide".format(sum(widths), *widths)
        wanted += " and else of one shape"
        if packed:
            wanted += f", or {_one_of(dict.fromkeys(x.width for x in packed))} bytes wide"
        expect(bool(found), name, wanted, _describe(cache, rotary))
        check_dtype(name, cache.dtype, FP8_CACHES[::-1], f", as it is {found[0].width} wide")
    names = [x.name for x in found]
    wanted = f"be {_one_of(map(repr, names))} for this q and a {name} that is {found[0].width} wide"
    expect(named in names or (named is None and len(names) == 1), "kv_format", wanted, repr(named))
    return CACHE_FORMATS[named or names[0]]


def check_scales_apart(name: str, cache: TensorInfo, page_axes: bool) -> None:
    """A page is one run of bytes there, and its last two axes only tell how long that is."""
    wanted = f"be (pages, page size, {cache.shape[-1]}), with each page's bytes contiguous"
    fits = page_axes and cache.strides[-1] == 1
    fits = fits and (cache.shape[1] <= 1 or cache.strides[1] == cache.shape[-1] or 0 in cache.shape)
    expect(fits, name, wanted, f"shape {cache.shape} and strides {cache.strides}")


def as_rows(cache: TensorInfo, cache_format: CacheFormat) -> TensorInfo:
    """The cache, less any scales that lie apart."""
    if not cache_format.scales_apart:
        return cache
    width = cache_format.row_bytes
    strides = cache.strides[0], *[width] * (len(cache.shape) - 2), 1
    return TensorInfo((*cache.shape[:-1], width), strides, cache.dtype)


def check_descale_pair(call: Any) -> None:
    if call.rotary_descale is not None:
        cache_format = call.cache_format
        fits = cache_format.is_quantised and not cache_format.is_packed
        wanted = "be a pair only with a 16-bit q over plain e4m3 rows"
        expect(
            fits, "kv_descale", wanted, f"a pair with a {call.q.dtype} q and {cache_format.name}"
        )
        expect(call.kv_descale is not None, "kv_descale[0]", "be a tensor", None)
        check_one_element("kv_descale[0]", call.kv_descale, call)
