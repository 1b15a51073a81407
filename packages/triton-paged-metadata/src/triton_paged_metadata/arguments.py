"""Whether a call has a meaning. What only the kernels cannot do is checked where they are planned.

Each function that checks a call with a result returns that result's shape.
"""

from typing import Any

import torch
from torch import Tensor

from ._cache_formats import CACHE_FORMATS, WIDTHS, CacheFormat
from ._checks import check_count, check_flag, check_no_overlap, check_tensor, expect
from ._formats import SCALE_BYTES

FP8 = torch.float8_e4m3fn
INT32, SLOTS, BYTES = (torch.int32,), (torch.int32, torch.int64), (torch.uint8, FP8)
HALVES = torch.bfloat16, torch.float16
SOURCES = *HALVES, torch.float32
#: The reference also takes float64, so that it can be exact.
E4M3, KEY_SCALES = (FP8, torch.float64), (torch.float32, torch.int32, torch.float64)
LOGITS = torch.float32, torch.bfloat16, torch.float64
SCALE_FORMATS = "float32", "ue8m0"
Size = tuple[int, int]


def _result(out: Any, shape: Size, dtypes: tuple[torch.dtype, ...], beside: Tensor) -> Size:
    if out is not None:
        check_tensor("out", out, dtypes, shape, beside=beside)
        check_no_overlap("out", out)
    return shape


def check_schedule(context_lens: Any, block_size: Any, num_sms: Any, out: Any) -> Size:
    check_tensor("context_lens", context_lens, INT32, ("batch",), ("batch", "tokens"))
    shape = tuple(context_lens.shape)
    expect(len(shape) == 1 or shape[1] > 0, "context_lens", "have a last column", shape)
    check_count("context_lens' length", shape[0])
    check_count("block_size", block_size, 1)
    check_count("num_sms", num_sms, 1)
    return _result(out, (num_sms + 1, 2), INT32, context_lens)


def _check_indexer_cache(name: str, cache: Any, dim: int, beside: Tensor) -> None:
    shapes = ("pages", "page", 1, dim + SCALE_BYTES), ("pages", "page", dim + SCALE_BYTES)
    check_tensor(name, cache, BYTES, *shapes, beside=beside)
    expect(cache.shape[1] > 0, name, "have pages of at least one key", tuple(cache.shape))
    whole = cache.shape[0] == 0 or cache[0].is_contiguous()
    expect(whole, name, "have contiguous pages", f"strides {cache.stride()}")


def check_scale_format(scale_format: Any) -> None:
    known = isinstance(scale_format, str) and scale_format in SCALE_FORMATS
    expect(known, "scale_format", f"be among {SCALE_FORMATS}", repr(scale_format))


def _check_q_scale(q_scale: Any, weights: Tensor, keys_have_ue8m0: bool) -> None:
    if q_scale is not None:
        check_tensor("q_scale", q_scale, INT32, tuple(weights.shape), beside=weights)
        expect(keys_have_ue8m0, "q_scale", "come with UE8M0 scales of the keys", "float32 ones")


def check_paged_logits(
    q: Any,
    kv_cache: Any,
    weights: Any,
    context_lens: Any,
    page_table: Any,
    schedule: Any,
    max_context_len: Any,
    clean: Any,
    scale_format: Any,
    q_scale: Any,
    requests: Any,
    out: Any,
) -> Size:
    check_tensor("q", q, E4M3, ("batch", "tokens", "heads", "dim"))
    batch, tokens, heads, dim = q.shape
    _check_indexer_cache("kv_cache", kv_cache, dim, q)
    check_tensor("weights", weights, LOGITS, (batch * tokens, heads), beside=q)
    check_tensor("context_lens", context_lens, INT32, (batch, tokens), (batch,), beside=q)
    check_tensor("page_table", page_table, INT32, (batch, "pages a request"), beside=q)
    check_tensor("schedule", schedule, INT32, ("num_sms + 1", 2), beside=q)
    expect(schedule.shape[0] > 1, "schedule", "have at least two rows", tuple(schedule.shape))
    check_count("max_context_len", max_context_len)
    check_flag("clean", clean)
    check_scale_format(scale_format)
    _check_q_scale(q_scale, weights, scale_format == "ue8m0")
    if requests is not None:
        check_tensor("requests", requests, INT32, (batch,), beside=q)
    return _result(out, (batch * tokens, max_context_len), LOGITS, q)


def check_ragged_logits(
    q: Any,
    k: Any,
    k_scale: Any,
    weights: Any,
    starts: Any,
    ends: Any,
    clean: Any,
    max_keys: Any,
    q_scale: Any,
    out: Any,
) -> Size:
    check_tensor("q", q, E4M3, ("tokens", "heads", "dim"))
    tokens, heads, dim = q.shape
    check_tensor("k", k, E4M3, ("keys", dim), beside=q)
    check_count("k's length", keys := k.shape[0])
    check_tensor("k_scale", k_scale, KEY_SCALES, (keys,), (keys, 1), beside=q)
    check_tensor("weights", weights, LOGITS, (tokens, heads), beside=q)
    check_tensor("starts", starts, INT32, (tokens,), beside=q)
    check_tensor("ends", ends, INT32, (tokens,), beside=q)
    check_flag("clean", clean)
    if max_keys is not None:
        check_count("max_keys", max_keys)
    _check_q_scale(q_scale, weights, k_scale.dtype == torch.int32)
    return _result(out, (tokens, keys if max_keys is None else max_keys), LOGITS, q)


def check_topk(
    logits: Any, lengths: Any, k: Any, starts: Any, page_table: Any, page_size: Any, out: Any
) -> Size:
    check_tensor("logits", logits, LOGITS, ("rows", "columns"))
    rows, columns = logits.shape
    check_count("logits' width", columns)
    check_tensor("lengths", lengths, INT32, (rows,), ("batch", "tokens"), beside=logits)
    expect(lengths.numel() == rows, "lengths", f"have {rows} entries", tuple(lengths.shape))
    check_count("k", k)
    if starts is not None:
        check_tensor("starts", starts, INT32, (rows,), beside=logits)
    if page_table is None:
        expect(page_size is None, "page_size", "come with page_table", page_size)
    else:
        check_tensor("page_table", page_table, INT32, ("batch", "pages a request"), beside=logits)
        batch = page_table.shape[0]
        shared = rows == 0 or (batch > 0 and rows % batch == 0)
        expect(shared, "page_table", f"have a number of rows that divides {rows}", batch)
        check_count("page_size", page_size, 1)
    return _result(out, (rows, k), INT32, logits)


def check_indexer_append(
    cache: Any, k: Any, slots: Any, power_of_two: Any, scale_format: Any
) -> None:
    check_scale_format(scale_format)
    check_tensor("k", k, SOURCES, ("tokens", "dim"), ("tokens", 1, "dim"))
    expect(k.shape[-1] > 0, "k", "have at least one channel", tuple(k.shape))
    _check_indexer_cache("cache", cache, k.shape[-1], k)
    check_no_overlap("cache", cache)
    check_tensor("slots", slots, SLOTS, (k.shape[0],), beside=k)
    check_flag("power_of_two_scales", power_of_two)


def kv_parts(kv: Any) -> tuple[Any, Any]:
    """A (latent, rotary) pair, or the packed tensor and None."""
    if not isinstance(kv, tuple | list):
        return kv, None
    is_pair = len(kv) == 2 and kv[1] is not None
    expect(is_pair, "kv", "be a tensor or a (latent, rotary) pair", "another sequence", TypeError)
    return kv[0], kv[1]


def _key_widths(kv: Any, rotary: Any) -> tuple[int, int]:
    def check(name: str, x: Any, dtypes: Any, tokens: Any, widths: Any, beside: Any = None) -> None:
        shapes = [(tokens, *head, n) for n in dict.fromkeys(widths) for head in ((), (1,))]
        check_tensor(name, x, dtypes, *shapes, beside=beside)

    if rotary is None:
        check("kv", kv, SOURCES, "tokens", map(sum, WIDTHS))
        return next(widths for widths in WIDTHS if sum(widths) == kv.shape[-1])
    check("kv", kv, SOURCES, "tokens", (latent for latent, _ in WIDTHS))
    fitting = [widths for widths in WIDTHS if widths[0] == kv.shape[-1]]
    check("kv's rotary part", rotary, (kv.dtype,), kv.shape[0], (x[1] for x in fitting), kv)
    return next(widths for widths in fitting if widths[1] == rotary.shape[-1])


def check_mla_append(
    cache: Any, kv: Any, rotary: Any, slots: Any, power_of_two: Any, kv_format: Any, descale: Any
) -> CacheFormat:
    """Returns the cache's format."""
    widths, is_half = _key_widths(kv, rotary), getattr(cache, "dtype", None) in HALVES
    rows = [x for x in CACHE_FORMATS.values() if x[1:3] == widths and is_half != bool(x.codes)]
    axes = ("pages", "page", 1), ("pages", "page"), ("slots",)
    layouts = [(*first, n) for n in dict.fromkeys(x.width for x in rows) for first in axes]
    check_tensor("cache", cache, BYTES + HALVES, *layouts, beside=kv)
    check_no_overlap("cache", cache)
    check_tensor("slots", slots, SLOTS, (kv.shape[0],), beside=kv)
    names = [x.name for x in rows if x.width == cache.shape[-1]]
    wanted = f"be {' or '.join(map(repr, names))} for these tokens and this cache"
    is_clear = kv_format in names or (kv_format is None and len(names) == 1)
    expect(is_clear, "kv_format", wanted, repr(kv_format))
    found = CACHE_FORMATS[kv_format or names[0]]
    if kv_format is None and not found.scales:  # bare bytes may be a slice of packed keys
        wanted = f"be {FP8} at this width, unless kv_format names its bytes"
        expect(cache.dtype != torch.uint8, "cache", wanted, cache.dtype)
    if found.scales_apart:
        fits = cache.dim() > 2 and (cache.shape[1] <= 1 or cache.stride(1) == found.width)
        wanted = f"be (pages, page size, {found.width}), with each page's bytes contiguous"
        expect(fits, "cache", wanted, f"shape {tuple(cache.shape)} and strides {cache.stride()}")
    check_flag("power_of_two_scales", power_of_two)
    wanted = "go with an FP8 cache that has float32 or UE8M0 scales"
    fits = not power_of_two or found.scales in ("float32", "ue8m0")
    expect(fits, "power_of_two_scales", wanted, f"{found.name} in {cache.dtype}")
    if descale is not None:
        is_plain = bool(found.codes) and not found.scales
        expect(is_plain, "kv_descale", "go with plain e4m3 rows", found.name)
        check_tensor("kv_descale", descale, (torch.float32,), (), (1,), beside=kv)
    return found


def check_csr(indptr: Any, indices: Any, width: Any, out: Any) -> Size:
    check_tensor("indptr", indptr, INT32, ("batch + 1",))
    expect(indptr.shape[0] > 0, "indptr", "have shape (batch + 1,)", tuple(indptr.shape))
    check_tensor("indices", indices, INT32, ("pages",), beside=indptr)
    check_count("indices' length", indices.shape[0])
    check_count("width", width)
    return _result(out, (indptr.shape[0] - 1, width), INT32, indptr)
