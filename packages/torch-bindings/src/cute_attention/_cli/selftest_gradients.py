"""The backward kernels' cases of `cute-attention selftest`. The reference is their forward pass."""

from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_core import SoftCap, Variant
from cute_core.runtime.spec import Spec
from cute_fmha_prefill import attention_backward, backward_kernel_specs
from cute_fmha_prefill.backward import configs

from .. import reference
from .._runtime.describe import dtype_name

BF16, FP16 = torch.bfloat16, torch.float16
_LIMITS = {BF16: 1e-2, FP16: 2e-3}  # of the relative error
_HEADS, _KEY_HEADS = 12, 4

Named = dict[str, Any]  # tensors, by their argument's name


def _rows_hold(found: Tensor, exact: Tensor, limit: float) -> bool:
    """A row's exact gradient may be nearly zero, so small ones are measured by the usual size."""
    sizes = exact.norm(dim=-1)
    allowed = 3 * limit * sizes.maximum(sizes.square().mean().sqrt())
    return bool(((found - exact).norm(dim=-1) <= allowed).all())


def _judge(found: Named, exact: Named, limit: float) -> str:
    errors = {name: float((found[name] - x).norm() / x.norm()) for name, x in exact.items()}
    rows_hold = all(_rows_hold(found[name], x, limit) for name, x in exact.items())
    if rows_hold and all(error <= limit for error in errors.values()):
        return f"ok, error {max(errors.values()):.1e}"
    each = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    return f"WRONG: errors {each}; rows hold: {rows_hold}"


def _run_kernels(inputs: Named, others: dict[str, Any]) -> Named:
    found = {name: torch.full_like(x, torch.nan) for name, x in inputs.items()}
    targets: Named = {f"grad_{name}": x for name, x in found.items()}
    call = partial(attention_backward, **inputs, **targets, **others)
    call(workspace=inputs["q"].new_full((call(workspace=None),), 0xFF, dtype=torch.uint8))
    return found


class Gradients(NamedTuple):
    dtype: torch.dtype
    dims: tuple[int, int]
    ragged: bool  # and then also masked, with a sink, and deterministic
    variant: Variant | None = None

    def __str__(self) -> str:
        layout = "ragged masked deterministic" if self.ragged else "dense full"
        variant = f", {type(self.variant).__name__}" if self.variant else ""
        shape = f"{dtype_name(self.dtype)} {self.dims[0]}/{self.dims[1]}"
        return f"attention's gradients {shape} {layout}{variant}:"

    def specs(self, arch: str) -> list[Spec]:
        shape: dict[str, Any] = {"head_dim": self.dims[0], "value_dim": self.dims[1]}
        name = dtype_name(self.dtype)
        return backward_kernel_specs(arch, dtype=name, variant=self.variant, **shape)

    def problem(self, device: str, tokens: int) -> tuple[Named, dict[str, Any]]:
        """The inputs that get a gradient, and the options.

        Every query spreads its weight over many keys. Otherwise the rounding of the output alone
        would fail an odd row among thousands.
        """
        keys, (qk_dim, v_dim) = tokens + 60, self.dims
        shapes = (tokens, _HEADS, qk_dim), (keys, _KEY_HEADS, qk_dim), (keys, _KEY_HEADS, v_dim)
        q, k, v = (torch.randn(2, *shape, device=device).to(self.dtype) for shape in shapes)
        k *= torch.linspace(1, 0.5, keys, device=device)[:, None, None]
        k[1, -7:] = v[1, -7:] = torch.nan
        numbers = [
            keys + 3 * self.ragged,
            keys - 10,
            0,
            tokens,
            2 * tokens - 5,
            0,
            keys + 3,
            2 * keys,
        ]
        used, q_starts, k_starts = torch.tensor(numbers, device=device).int().split([2, 3, 3])
        inputs, options = {"q": q, "k": k, "v": v}, {"seqused_k": used, "variant": self.variant}
        if not self.ragged:
            return inputs, options
        inputs = {name: x.flatten(0, 1) for name, x in inputs.items()}
        inputs["sink"] = torch.linspace(2, 6, _HEADS, device=device)
        starts = {"cu_seqlens_q": q_starts, "cu_seqlens_k": k_starts}
        return inputs, options | starts | {"window": (tokens // 2, 0), "deterministic": True}

    def verdict(self, device: str, tokens: int = 1100) -> str:
        torch.manual_seed(0)
        inputs, options = self.problem(device, tokens)
        wide = {n: x.clone() if n == "sink" else x.double() for n, x in inputs.items()}
        leaves = {name: x.requires_grad_() for name, x in wide.items()}
        results = reference.attention(**leaves, **options, return_lse=True)
        out, lse = results[0].detach().to(self.dtype), results[1].detach().float()
        grad_out, grad_lse = torch.randn_like(out), torch.randn_like(lse)
        given = grad_out.double(), grad_lse.double()
        exact = torch.autograd.grad(results, list(leaves.values()), given)
        options |= {"out": out, "lse": lse, "grad_out": grad_out, "grad_lse": grad_lse}
        found, *again = (_run_kernels(inputs, options) for _ in range(1 + self.ragged))
        line = _judge(found, dict(zip(leaves, exact, strict=True)), _LIMITS[self.dtype])
        same = all(torch.equal(x, found[name]) for run in again for name, x in run.items())
        return line if same or not line.startswith("ok") else "WRONG: two runs differ"


def cases(arch: str, quick: bool) -> list[Gradients]:
    """Each main kernel has a twin for variants, with other tiles."""
    dtypes, dims = (
        [BF16] if quick else [BF16, FP16],
        [(x.qk_dim, x.v_dim) for x in configs(arch, "bfloat16")],
    )
    return [
        *(Gradients(*case) for case in product(dtypes, dims, (False, True))),
        *(Gradients(BF16, pair, True, SoftCap(2)) for pair in ([(128, 128)] if quick else dims)),
    ]
