"""Lets SGLang's attention backends run from its Python wheel alone, and without a GPU.

Its compiled packages are replaced by empty ones, even where they are installed. So a test that
reaches one of SGLang's attention kernels fails.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

from benchmarks.engines.privacy import PRIVATE
from cute_core.runtime.gpus import Device, device_count

DEVICE = "cuda" if device_count() else "cpu"
_COMPILED = "deep_gemm", "flash_mla", "flashinfer", "sgl_fa3", "sgl_kernel"
_HOOKED = "flashinfer.decode.", "deep_gemm.fp8_", "deep_gemm.get_"  # functions, not modules


class _EmptyPackage(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*arguments, **keywords):
            raise AssertionError(f"SGLang called {self.__name__}.{name}")

        # When it sees a GPU, SGLang derives from some of these.
        return type(name, (), {"__new__": refuse}) if name[0].isupper() else refuse


class _EmptyPackages:
    """A finder and a loader."""

    def find_spec(self, name, path=None, target=None):
        is_compiled = name.partition(".")[0] in _COMPILED
        is_compiled &= not name.startswith(_HOOKED)
        return ModuleSpec(name, self, is_package=True) if is_compiled else None

    def create_module(self, spec):
        return _EmptyPackage(spec.name)

    def exec_module(self, module):
        pass


def set_up():
    os.environ.update(PRIVATE, CUTE_SGLANG="1", TORCHDYNAMO_DISABLE="1")
    os.environ["SGLANG_OPT_USE_TOPK_V2"] = "0"  # minutes of nvcc, and the kit brings its own lists
    if DEVICE == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    sys.meta_path.insert(0, _EmptyPackages())
    sys.modules["sgl_kernel.scalar_type"] = None  # SGLang has its own for want of that
    sys.modules["vllm"] = None  # SGLang would borrow from it


def _pack_keys(latent, rotary, scale_ue8m0):
    """SGLang has this and the next in Triton, which the interpreter takes minutes over."""
    from cute_attention import reference

    records = torch.empty(len(latent), 656, dtype=torch.uint8)
    keys = torch.cat([latent, rotary], dim=-1).flatten(1)
    slots = torch.arange(len(keys))
    reference.append_mla_cache(records, keys, slots, power_of_two_scales=scale_ue8m0)
    return [x.contiguous() for x in records[:, None].split([528, 128], dim=-1)]


def _unpack_keys(cache, slots):
    records = cache.view(torch.uint8).view(-1, 1, 656)[slots]
    latent, scales, rotary = (x.contiguous() for x in records.split([512, 16, 128], dim=-1))
    scales = scales.view(torch.float32).repeat_interleave(128, dim=-1)
    latent = (latent.view(torch.float8_e4m3fn).float() * scales).bfloat16()
    return torch.cat([latent, rotary.view(torch.bfloat16)], dim=-1)


def start():
    """Load the plug-in as SGLang does, and fill in what its backends need beside attention."""
    import deep_gemm
    import sgl_kernel

    from cute_attention import merge_states
    from cute_attention.integrations import _limits

    sgl_kernel.merge_state_v2 = lambda a, a_lse, b, b_lse: merge_states(
        [a, b], [a_lse, b_lse], return_lse=True
    )
    deep_gemm.get_num_sms = lambda: 132
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.kernels.jit.utils.compile import ninja
    from sglang.kernels.ops.attention import utils
    from sglang.srt.layers.attention import dsa_backend

    # Without nvcc, which is slow, SGLang writes its caches with PyTorch and Triton.
    ninja.build = _EmptyPackage("nvcc").build
    utils.concat_mla_absorb_q = lambda latent, rotary, out: torch.cat([latent, rotary], -1, out=out)
    # A buffer of FlashInfer's kernel, which only Blackwell has.
    dsa_backend.DeepseekSparseAttnBackend._multi_ctas_kv_counter_for = lambda *_: None
    dsa_backend.make_persistent_multi_ctas_kv_counter_buffer = lambda *_, **__: None
    if DEVICE == "cpu":
        import triton.language as tl
        from sglang.srt.layers.attention import (
            attention_registry,
            deepseek_v4_backend,
            flashattention_backend,
        )
        from sglang.srt.mem_cache import memory_pool

        tl.extra.cuda.gdc_wait = tl.extra.cuda.gdc_launch_dependents = lambda: None  # interpreted
        _limits.numbered_gpu = lambda ordinal: Device.any_of("sm_90a")
        for module in (attention_registry, flashattention_backend, torch.cuda):
            module.get_device_capability = lambda *device: (9, 0)
        flashattention_backend.current_device_index = lambda: 0
        dsa_backend._supports_dsa_mha_one_shot = lambda device_sm: True  # as on Hopper
        deepseek_v4_backend.is_cuda = lambda: True  # only then does it look for FlashMLA
        memory_pool.quantize_k_cache_separate = _pack_keys
        dsa_backend.dequantize_k_cache_paged_dsa = _unpack_keys
