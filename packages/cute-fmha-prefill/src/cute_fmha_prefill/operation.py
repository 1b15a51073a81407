"""The arguments of `attention`, and what makes them acceptable."""

from cute_core.attention.mask import UNBOUNDED
from cute_core.attention.pages import check_paging
from cute_core.operation import Operation, arguments
from cute_core.operation.arguments import result, scratch, tensor
from cute_core.runtime import checks
from cute_core.runtime.checks import ALIGN_BYTES, check_under, expect
from cute_core.runtime.tensors import E4M3, FP8_DTYPES, TensorInfo, element_bytes, out_dtype

from . import block_mask

DTYPES = ("bfloat16", "float16", *FP8_DTYPES)
MAX_HEAD_DIM = 512


def _check_descale(name: str, x: TensorInfo, call: "Attention") -> None:
    full = call.batch, call.k.shape[-2]
    # With one axis, requests could be taken for heads.
    per_head = len(x.shape) == 2 and all(n in (1, m) for n, m in zip(x.shape, full, strict=True))
    wanted = f"have one element, or shape (batch, KV heads) = {full}"
    expect(x.shape in ((), (1,)) or per_head, name, wanted, x.shape)


class Attention(Operation):
    name = "attention"

    q = tensor(required=True, aligned_rows=True, differentiable=True)
    k = tensor(required=True, aligned_rows=True, differentiable=True)
    v = tensor(required=True, aligned_rows=True, differentiable=True)
    out = result(required=True, aligned_rows=True)
    lse = result(wanted_by="return_lse")
    cu_seqlens_q = arguments.OFFSETS
    cu_seqlens_k = arguments.OFFSETS
    seqused_q = arguments.LENGTHS
    seqused_k = arguments.LENGTHS
    seqstart_k = arguments.LENGTHS
    page_table = arguments.PAGE_TABLE
    sink = arguments.sink(differentiable=True)
    q_descale = tensor(dtype="float32", check=_check_descale)
    k_descale = tensor(dtype="float32", check=_check_descale)
    v_descale = tensor(dtype="float32", check=_check_descale)
    counter = scratch()
    workspace = scratch()

    causal = arguments.FLAG
    window = arguments.WINDOW
    scale = arguments.SCALE
    batch_invariant = arguments.FLAG
    variant = arguments.VARIANT
    return_lse = arguments.REQUEST
    deterministic = arguments.AUTOGRAD_FLAG
    paired_lse = arguments.AUTOGRAD_FLAG  # asks for an LSE with `lse_words` of 2

    block_indices = block_mask.INDICES
    block_counts = block_mask.COUNTS
    full_block_indices = block_mask.FULL_INDICES
    full_block_counts = block_mask.FULL_COUNTS
    block_queries = block_mask.SIZE
    block_keys = block_mask.SIZE

    @property
    def kv_dtype(self) -> str:
        """A cache of bytes holds the query's type of FP8, or else e4m3."""
        q, k = self.q.dtype, self.k.dtype
        return k if k != "uint8" else q if q in FP8_DTYPES else E4M3

    @property
    def most_keys(self) -> int:
        """That a request can have. The host knows no more of its length."""
        return self.k.shape[-3] * (self.page_table.shape[1] if self.page_table else 1)

    @property
    def most_keys_in_all(self) -> int:
        return self.most_keys * (1 if self.cu_seqlens_k else self.batch)

    @property
    def has_block_mask(self) -> bool:
        return block_mask.lists_of(self) is not None

    @property
    def lse_words(self) -> int:
        """2 if the LSE has a last axis of (value, residual); see `cute_core.attention.lse`."""
        given = self.lse is not None and self.lse.shape == (*self.q.shape[:-1], 2)
        return 2 if given or self.paired_lse else 1

    @property
    def batched_lse(self) -> TensorInfo | None:
        return self.lse and self.lse.with_rank(4 if self.lse_words == 2 else 3)

    def results(self) -> dict[str, TensorInfo]:
        rows = self.q.shape[:-1]
        return {
            "out": TensorInfo.contiguous((*rows, self.v.shape[-1]), out_dtype(self.q.dtype)),
            "lse": TensorInfo.contiguous((*rows, 2) if self.lse_words == 2 else rows, "float32"),
        }

    def check_operands(self) -> None:
        for name, offsets in (("q", "cu_seqlens_q"), ("k", "cu_seqlens_k"), ("v", "cu_seqlens_k")):
            shape, ragged = getattr(self, name).shape, getattr(self, offsets) is not None
            wanted = f"be (batch, tokens, heads, dim), or (tokens, heads, dim) with {offsets}"
            got = f"shape {shape} with{'' if ragged else 'out'} it"
            expect(len(shape) == (3 if ragged else 4), name, wanted, got)
        q, k, v = self.q, self.k, self.v
        others = ("uint8",) if q.dtype in FP8_DTYPES else (*FP8_DTYPES, "uint8")
        wanted = f"be {q.dtype} like q, or {' or '.join(others)}"
        expect(k.dtype in (q.dtype, *others), "k", wanted, k.dtype, TypeError)
        expect(v.dtype == k.dtype, "v", f"be {k.dtype} like k", v.dtype, TypeError)
        heads, dim = q.shape[-2:]
        expect(dim > 0, "q", "have a positive head dim", dim)
        expect(k.shape[-1] == dim, "k", f"have q's head dim {dim}", k.shape[-1])
        wanted = f"have k's shape {k.shape[:-1]} before the head dim"
        expect(v.shape[:-1] == k.shape[:-1], "v", wanted, v.shape[:-1])
        wanted = f"have a number of heads that divides q's {heads}"
        expect(k.shape[-2] > 0 and heads % k.shape[-2] == 0, "k", wanted, k.shape[-2])

    def check_combination(self) -> None:
        check_paging(self, cache="k", lengths="seqused_k")
        block_mask.check_block_mask(self)

    def check_kernel_limits(self) -> None:
        check_dtype("q", self.q.dtype)
        for name in ("q", "k", "v", "out"):
            x = getattr(self, name)
            check_head_dim(name, x.shape[-1], x.dtype)
            check_under(name, x.shape[-3], UNBOUNDED, "tokens")
        super().check_kernel_limits()
        if self.has_block_mask:
            block_mask.check_block_size(self, queries=1, keys=block_mask.KEY_STEP)
            wanted = "be False with block_mask"
            expect(not self.batch_invariant, "batch_invariant", wanted, True, NotImplementedError)
        for name in ("q_descale", "k_descale", "v_descale"):
            wanted, got = "be None unless k and v are FP8", f"a tensor, with k of {self.k.dtype}"
            fits = getattr(self, name) is None or self.k.element_bytes == 1
            expect(fits, name, wanted, got, NotImplementedError)
        if self.lse is not None and self.lse_words == 2:
            adjacent = self.lse.strides[-1] == 1 or 0 in self.lse.shape
            expect(adjacent, "lse", "have a last stride of 1 if it holds pairs", self.lse.strides)
        if (x := self.counter) is not None:
            fits, got = x.shape == (1,) and x.dtype == "int32", f"{x.dtype} of shape {x.shape}"
            expect(fits, "counter", "be int32 of shape (1,)", got)


def check_head_dim(name: str, dim: int, dtype: str) -> None:
    align = ALIGN_BYTES // element_bytes(dtype)
    wanted = f"have a head dim that is a multiple of {align} up to {MAX_HEAD_DIM}"
    expect(0 < dim <= MAX_HEAD_DIM and dim % align == 0, name, wanted, dim, NotImplementedError)


def check_dtype(name: str, dtype: str) -> None:
    checks.check_dtype(name, dtype, DTYPES)
