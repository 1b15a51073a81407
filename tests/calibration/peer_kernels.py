"""The peers' SM100 kernels for the problems in `bounds.cases`.

Run as `python peer_kernels.py FOLDER NAME ...`, this leaves their PTX and IR in the folder.
FlashAttention-4 chooses its own, for the whole problem on a B200. FlashInfer's are named here.
"""

import os
import runpy
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from decode_cases import DecodeCase, compile_flashinfer_decode
from dumps import compile_all
from flashinfer_source import attention_module
from mla_cases import FP8, MlaCase, compile_flashinfer_mla

from bounds.cases import BLACKWELL
from bounds.estimates import has_simulated_latent_peer
from bounds.problem import LATENT, ROTARY, SMS
from ptxsim.rates import B200

FA4, FLASHINFER = "FlashAttention-4", "FlashInfer"


class PeerKernel(NamedTuple):
    case: str
    library: str

    def __str__(self):
        return f"{self.case.replace('/', '-')}-{self.library}"


def _flashinfer_serves(problem):
    """Its prefill kernel takes 192/128 in FP8 only, and no other dim of ours."""
    return problem.queries == 1 or problem.dims in ((64, 64), (128, 128))


def peer_kernels(name):
    """Those that serve a case and that the simulator runs."""
    problem = BLACKWELL[name].whole
    libraries = [FA4]
    is_latent = problem.kind in ("mla", "sparse")
    if problem.kind == "ragged logits" or (is_latent and not has_simulated_latent_peer(problem)):
        libraries = []
    elif problem.kind == "paged logits":
        libraries = [FLASHINFER]
    elif problem.kind == "mla" or (problem.kind == "forward" and _flashinfer_serves(problem)):
        libraries = [FA4, FLASHINFER]
    return [PeerKernel(name, library) for library in libraries]


def _compile_flash_attention(problem):
    import torch
    from flash_attn.cute import config, interface
    from torch._subclasses.fake_tensor import FakeTensorMode

    def empty(*shape, dtype=torch.float8_e4m3fn if problem.fp8 else torch.bfloat16):
        return torch.empty(*shape, dtype=dtype, device="cuda")

    def select(inputs):
        # The static persistent scheduler asks the driver for the SM count, so another stands in.
        chosen = config.select_fwd_config(inputs)
        if chosen.is_static_persistent:
            return config.derive_fwd_config(chosen, inputs, is_static_persistent=False)
        return chosen

    os.environ["FLASH_ATTENTION_NUM_SMS"] = str(B200.sms)
    interface.select_fwd_config = select
    interface._bwd_preprocess = interface._bwd_postprocess_convert = lambda *_, **__: None
    interface._flash_attn_fwd.compile_cache.clear()  # a hit would leave no dump
    interface._flash_attn_bwd.compile_cache.clear()
    requests, keys = problem.requests, problem.keys
    rows = requests, problem.queries, problem.heads
    with FakeTensorMode():
        if problem.kind in ("forward", "backward"):
            q, out = (empty(*rows, dim) for dim in problem.dims)
            k, v = (empty(requests, keys, problem.kv_heads, dim) for dim in problem.dims)
            if problem.kind == "forward":
                interface._flash_attn_fwd(q, k, v, causal=problem.causal)
            else:
                lse = empty(requests, problem.heads, problem.queries, dtype=torch.float32)
                interface._flash_attn_bwd(q, k, v, out, out, lse, causal=problem.causal)
            return
        if problem.kind == "mla":
            stored = requests * keys // problem.page, problem.page
            table = empty(requests, keys // problem.page, dtype=torch.int32)
            options = {"page_table": table, "seqused_k": empty(requests, dtype=torch.int32)}
        else:
            stored = requests, keys
            options = {"gather_kv_indices": empty(*rows[:2], keys, dtype=torch.int32)}
        q, qv = (empty(*rows, dim) for dim in (ROTARY, LATENT))
        k, v = (empty(*stored, 1, dim) for dim in (ROTARY, LATENT))
        interface._flash_attn_fwd(q, k, v, qv, causal=problem.causal, **options)


def _compile_flashinfer_prefill(problem):
    import cutlass
    from cutlass import Float32, Int32, cute

    def tensor(dtype):
        """Its axes are requests, tokens, KV heads, the heads of each, and channels."""
        sizes, order = (*(cute.sym_int() for _ in range(4)), dim), (4, 3, 2, 1, 0)
        make = cute.runtime.make_fake_compact_tensor
        return make(dtype, sizes, stride_order=order, assumed_align=32)

    module, dim = attention_module("fmha.fmha"), problem.dims[0]
    masks = module.fmha_utils.MaskEnum
    kernel = module.BlackwellFusedMultiHeadAttentionForward(
        qk_acc_dtype=Float32,
        pv_acc_dtype=Float32,
        mma_tiler=(128, 128),
        head_dim=dim,
        is_persistent=False,
        mask_type=masks.WINDOW_MASK_INFERENCE if problem.causal else masks.RESIDUAL_MASK,
        enable_ex2_emulation=True,
        enable_skip_correction=True,
        rescale_threshold=8.0,
        use_tma_store=False,
    )
    dtype = cutlass.Float8E4M3FN if problem.fp8 else cutlass.BFloat16
    tensors = *(tensor(dtype) for _ in "qkv"), tensor(cutlass.BFloat16)
    sizes, no_offsets_lse_or_sink, scales = (Int32(1),) * 8, [None] * 4, [Float32(1)] * 3
    window = None, Int32(0) if problem.causal else None
    rest = None, *window, None, None, cute.runtime.make_fake_stream(), False  # nothing is skipped
    cute.compile(kernel, *tensors, sizes, *no_offsets_lse_or_sink, *scales, *rest)


def _compile_flashinfer_logits(problem):
    from cutlass import Float32, Int32, Uint8, cute

    def tensor(dtype, *sizes, order=(1, 0)):
        sizes = tuple(size or cute.sym_int() for size in sizes)
        return cute.runtime.make_fake_compact_tensor(dtype, sizes, stride_order=order)

    source = "flashinfer/attn_scores/kernels/fp8_paged_mqa_logits.py"
    module = runpy.run_path(metadata.distribution("flashinfer-python").locate_file(source))
    kernel = module["FP8MQALogitsKernel"](
        phys_block_kv=problem.page,
        num_heads=problem.heads,
        next_n=problem.queries,
        num_sms=SMS,
        arch="sm_100a",
    )
    rows, dim = problem.queries * problem.heads, problem.dims[0]
    cache = tensor(Uint8, None, problem.page * (dim + 4))
    q = tensor(Uint8, rows, dim, None, order=(1, 0, 2))
    weights, logits = tensor(Float32, rows, None, order=(0, 1)), tensor(Float32, None, None)
    table, lengths = tensor(Int32, None, None), tensor(Int32, None, order=(0,))
    tensors = cache, q, weights, logits, table, lengths, tensor(Int32, None, 2)
    cute.compile(kernel, *tensors, Int32(1), Int32(1), cute.runtime.make_fake_stream())


def _compile(kernel):
    problem = BLACKWELL[kernel.case].whole
    dtype = FP8 if problem.fp8 else "bfloat16"
    if kernel.library == FA4:
        _compile_flash_attention(problem)
    elif problem.kind == "paged logits":
        _compile_flashinfer_logits(problem)
    elif problem.kind == "mla":
        shape = {"heads": problem.heads, "queries": problem.queries, "page": problem.page}
        compile_flashinfer_mla(MlaCase("flashinfer-python", dtype, ctas=2, **shape))
    elif problem.queries > 1:
        _compile_flashinfer_prefill(problem)
    else:
        group = problem.heads // problem.kv_heads
        compile_flashinfer_decode(DecodeCase("flashinfer-python", dtype, problem.dims[0], group))


if __name__ == "__main__":
    _, folder, *names = sys.argv
    chosen = [kernel for name in names for kernel in peer_kernels(name)]
    compile_all(chosen, _compile, "sm_100a", Path(folder))
