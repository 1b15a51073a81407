"""A product has keys on its rows, and the heads of a few tokens on its columns."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .._cache import hash_in_order


@gluon.constexpr_function
def operand_layout(dim: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=dim, element_bitwidth=8, rank=2)


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.jit
def token_and_head(column: gl.tensor, TOKENS: gl.constexpr) -> gl.tuple:
    """Four lanes take turns at pairs of columns, and so do the tokens: a lane has one token."""
    token, head = column // 2 % TOKENS, column // (2 * TOKENS) * 2 + column % 2
    return token.to(gl.int64), head.to(gl.int64)


@gluon.jit
def sum_heads(scores: gl.tensor, weights: gl.tensor, TOKENS: gl.constexpr) -> gl.tensor:
    """(keys, tokens)."""
    KEYS: gl.constexpr = scores.shape[0]
    HEADS: gl.constexpr = scores.shape[1] // TOKENS
    terms = gl.maximum(scores, 0.0, tl.PropagateNan.ALL) * weights[None, :]
    terms = gl.permute(gl.reshape(terms, (KEYS, HEADS // 2, TOKENS, 2)), (0, 2, 1, 3))
    return gl.sum(gl.reshape(terms, (KEYS, TOKENS, HEADS)), 2)


@gluon.jit
def here(x: gl.tensor) -> gl.tensor:
    """Or the compiler would put off a sum until after the product that needs its registers."""
    return gl.inline_asm_elementwise("", "=f,0", [x], gl.float32, is_pure=False, pack=1)


hash_in_order(globals())
