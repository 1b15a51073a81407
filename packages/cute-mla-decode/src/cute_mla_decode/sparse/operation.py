"""The arguments of `sparse_mla`, and what makes them acceptable."""

import math

from cute_core.operation import Operation, ResultShape, arguments
from cute_core.operation.arguments import result, scratch, tensor
from cute_core.runtime.checks import expect

from ..cache_formats import CACHE_FORMATS, LIKE_QUERY, PACKED_FP8, CacheFormat
from ..operation import check_rows, check_widths
from ..sizes import KEY, LATENT

DTYPES = ("bfloat16", "float16")
_MOST_INDICES = 1 << 28  # so that a `StaticSplit` counts in 32 bits


class SparseMla(Operation):
    name = "sparse_mla"

    q = tensor(required=True, aligned_rows=True)
    q_rotary = arguments.second_of("q")
    kv = tensor(required=True, aligned_rows=True)
    kv_rotary = arguments.second_of("kv")
    indices = tensor(required=True)
    topk_length = tensor()
    page_table = arguments.page_table()
    seqlens = arguments.lengths()
    cu_seqlens_q = arguments.offsets()
    sink = arguments.sink()
    out = result(required=True, aligned_rows=True)
    lse = result(wanted_by="return_lse")
    max_score = result(wanted_by="return_max_score", fill=-math.inf)
    workspace = scratch(required=True)

    causal = arguments.flag()
    scale = arguments.scale()
    out_scale = arguments.factor()
    batch_invariant = arguments.flag()
    return_lse = arguments.request()
    return_max_score = arguments.request()

    @property
    def cache_format(self) -> CacheFormat:
        if self.kv_rotary is not None:
            return LIKE_QUERY
        wanted = f"be {KEY} wide, {PACKED_FP8.width} bytes wide, or a (latent, rotary) pair"
        expect((width := int(self.kv.shape[-1])) in CACHE_FORMATS, "kv", wanted, self.kv.shape)
        return CACHE_FORMATS[width]

    def results(self) -> dict[str, ResultShape]:
        rows = ResultShape(self.q.shape[:-1], "float32")
        out = ResultShape((*rows.shape, LATENT), self.q.dtype)
        return {"out": out, "lse": rows, "max_score": rows}

    def check_operands(self) -> None:
        wanted = "be (batch, tokens, heads, width) or (tokens, heads, width)"
        expect(len(self.q.shape) in (3, 4), "q", wanted, f"shape {self.q.shape}")
        check_widths("q", self.q, self.q_rotary)
        expect(self.q.element_bytes > 1, "q", f"be {' or '.join(DTYPES)}", self.q.dtype, TypeError)
        self._check_cache()
        self._check_indices()
        self._check_requests()

    def _check_cache(self) -> None:
        shape, dtype = self.kv.shape, self.kv.dtype
        wanted = "be (slots, width) or (pages, page size, width), or have one head before the width"
        expect(len(shape) > 1 and shape[2:-1] in ((), (1,)), "kv", wanted, shape)
        if dtypes := self.cache_format.dtypes:
            wanted = f"be {' or '.join(dtypes)}, as it is {shape[-1]} wide"
            expect(dtype in dtypes, "kv", wanted, dtype, TypeError)
        else:
            check_widths("kv", self.kv, self.kv_rotary)
            wanted = f"be {self.q.dtype} as q is, or hold {PACKED_FP8.width}-byte packed keys"
            expect(dtype == self.q.dtype, "kv", wanted, dtype, TypeError)

    def _check_indices(self) -> None:
        tokens, indices = self.q.shape[:-2], self.indices
        expect(indices.dtype == "int32", "indices", "be int32", indices.dtype, TypeError)
        wanted = f"have shape ({', '.join(map(str, tokens))}, k) for this q"
        expect(indices.shape[:-1] == tokens, "indices", wanted, indices.shape)
        if (x := self.topk_length) is not None:
            expect(x.dtype == "int32", "topk_length", "be int32", x.dtype, TypeError)
            shapes = [tokens, tokens[:1]] if len(tokens) > 1 else [tokens]
            wanted = f"have shape {' or '.join(map(str, shapes))}"
            expect(x.shape in shapes, "topk_length", wanted, x.shape)

    def _check_requests(self) -> None:
        ragged, has_offsets = len(self.q.shape) == 3, self.cu_seqlens_q is not None
        wanted = "be None unless q is (tokens, heads, width)"
        expect(ragged or not has_offsets, "cu_seqlens_q", wanted, "a tensor")
        if self.page_table is None:
            why = "without page_table, as indices are then slots and not positions"
            expect(self.seqlens is None, "seqlens", f"be None {why}", "a tensor")
            expect(not self.causal, "causal", f"be False {why}", True)
        else:
            wanted = "be given with page_table if q is (tokens, heads, width)"
            expect(has_offsets or not ragged, "cu_seqlens_q", wanted, None)
            expect(self.seqlens is not None, "seqlens", "be given with page_table", None)

    def check_kernel_limits(self) -> None:
        super().check_kernel_limits()
        check_rows(self.q.shape[:-1])
        slots, k = math.prod(self.kv.shape[:-1]), self.indices.shape[-1]
        expect(slots < 1 << 31, "kv", f"have under {1 << 31} slots", slots)
        expect(k < _MOST_INDICES, "indices", f"have under {_MOST_INDICES} for each token", k)


def check_dtype(dtype: str) -> None:
    expect(dtype in DTYPES, "q", f"be {' or '.join(DTYPES)}", dtype, TypeError)
