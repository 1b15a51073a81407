"""The logits on compute capability 9.0, in Gluon: small programs that share an SM.

    paged.py        decode: pages by bulk copies, keys from registers
    wide_ragged.py  prefill with more than 32 heads: keys by TMA, sums beside the product
    sums.py         the order of a product's columns, and their sums
    plan.py         specs and launches

Narrower prefill takes the Triton kernel in `_logits_kernels.py`, as GPUs without WGMMA do for all.
Gluon is experimental, so this package is imported only for a GPU that needs it.
"""
