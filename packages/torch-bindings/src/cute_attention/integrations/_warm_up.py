"""One tiny call for each kind that an engine will make, so that no request waits for the compiler.

A first call loads every kernel that other lengths and batch sizes can need, and compiles those that
the cache lacks. So only dtypes, heads, dims, the page size and the options must be the real ones.
"""

from typing import Any

import torch
from torch import Tensor

from cute_mla_decode.dense import CACHE_FORMATS

from .._ops.attention import attention
from .._ops.indexer import get_paged_mqa_logits_metadata, mqa_logits, paged_mqa_logits, topk_indices
from .._ops.mla import mla_decode
from .._ops.sparse import sparse_mla
from ..compat._images import Images

FP8 = torch.float8_e4m3fn
INDEXER_PAGE_SIZE = 64  # in both engines, but for GLM-5.3's and DeepSeek-V4.1's
_LONG_LIST = 2048  # one token's is split between the SMs, so the combine kernel is loaded too
_WIDE_LOGITS = 1 << 15  # a few such rows may have a top-k kernel of their own


class WarmUp:
    """Each call has one request, with one query and one key."""

    def __init__(self, device: torch.device | str) -> None:
        self._device = device
        self._offsets = self._ints([0, 1])
        self._lengths = self._ints([1])
        self._page_table = self._ints([[0]])

    def _ints(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._device)

    def any_images(self) -> Images:
        return Images(self._ints([[0, 0]]), self._offsets)

    def paged_attention(
        self,
        *,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        heads: int,
        kv_heads: int,
        dims: tuple[int, int],
        page_size: int,
        **options: Any,
    ) -> None:
        """`dims` are those of keys and values."""
        q = self.zeros(1, heads, dims[0], dtype=dtype)
        k, v = (self.zeros(1, page_size, kv_heads, dim, dtype=kv_dtype) for dim in dims)
        attention(
            q,
            k,
            v,
            causal=True,
            cu_seqlens_q=self._offsets,
            seqused_k=self._lengths,
            page_table=self._page_table,
            **options,
        )

    def ragged_attention(
        self,
        *,
        dtype: torch.dtype,
        heads: int,
        kv_heads: int,
        dims: tuple[int, int],
        **options: Any,
    ) -> None:
        q = self.zeros(1, heads, dims[0], dtype=dtype)
        k, v = (self.zeros(1, kv_heads, dim, dtype=dtype) for dim in dims)
        offsets = self._offsets
        attention(q, k, v, causal=True, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **options)

    def mla_decode(
        self, *, dtype: torch.dtype, heads: int, width: int, page_size: int, **options: Any
    ) -> None:
        """With ragged queries, whose kernels include those of dense ones."""
        q, cache = (self.zeros(1, rows, width, dtype=dtype) for rows in (heads, page_size))
        pages = self._page_table, self._lengths
        mla_decode(q, cache, *pages, causal=True, cu_seqlens_q=self._offsets, **options)

    def sparse_mla(
        self, *, dtype: torch.dtype, heads: int, kv_format: str, extra_format: str | None = None
    ) -> None:
        def cache(name: str) -> Tensor:
            row = CACHE_FORMATS[name]
            return self.zeros(1, 2, row.width, dtype=FP8 if row.is_quantised else dtype)

        q = self.zeros(1, heads, CACHE_FORMATS[kv_format].key, dtype=dtype)
        indices = self.zeros(1, _LONG_LIST, dtype=torch.int32)
        extra: dict[str, Any] = {}
        if extra_format:
            extra = {"extra_kv": cache(extra_format), "extra_indices": indices}
        sparse_mla(q, cache(kv_format), indices, kv_format=kv_format, **extra)

    def topk(self, *, k: int, dtype: torch.dtype) -> None:
        for columns in (1, k + 1, _WIDE_LOGITS):
            topk_indices(self.zeros(1, columns, dtype=dtype), self._lengths, k)

    def indexer_logits(
        self,
        *,
        heads: int,
        dim: int,
        scale_format: str = "float32",
        weights_dtype: torch.dtype = torch.float32,
        logits_dtype: torch.dtype = torch.float32,
        page_size: int = INDEXER_PAGE_SIZE,
        paged: bool = True,
    ) -> None:
        """The ragged logits, and with `paged` those too."""
        sms = 1  # their number is no part of a kernel
        schedule = get_paged_mqa_logits_metadata(self._lengths, page_size, sms)
        cache = self.zeros(1, page_size, 1, dim + 4, dtype=torch.uint8)
        for tokens in (1, 2, 4) if paged else ():  # each has a kernel, and the last takes any more
            paged_mqa_logits(
                self.zeros(1, tokens, heads, dim, dtype=FP8),
                cache,
                self.zeros(tokens, heads, dtype=weights_dtype),
                self._lengths,
                self._page_table,
                schedule,
                max_context_len=1,
                scale_format=scale_format,
                out=self.zeros(tokens, 1, dtype=logits_dtype),
            )
        mqa_logits(
            self.zeros(1, heads, dim, dtype=FP8),
            self.zeros(1, dim, dtype=FP8),
            self.zeros(1, dtype=torch.int32 if scale_format == "ue8m0" else torch.float32),
            self.zeros(1, heads, dtype=weights_dtype),
            starts=self._ints([0]),
            ends=self._lengths,
            out=self.zeros(1, 1, dtype=logits_dtype),
        )
