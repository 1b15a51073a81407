"""Bad input raises before any launch, and the message names the argument."""

import pytest
import torch
from torch.autograd import forward_ad

from cute_attention import Alibi, RelativeBias, Sigmoid, attention

pytestmark = pytest.mark.launches_nothing
FP8 = torch.float8_e4m3fn


def ints(x, *values):
    return torch.tensor(values, dtype=torch.int32, device=x.device)


def fp8(x):
    return x.to(FP8)


def each(change):
    return lambda x: {"q": change(x), "k": change(x), "v": change(x)}


#: Changes to a good call on `x` of shape (2, 4, 2, 64). These have no meaning on any device.
MEANINGLESS = [
    (lambda x: {"k": None}, TypeError, "k must be a torch.Tensor, got NoneType"),
    (lambda x: {"q": [1.0]}, TypeError, "q must be a torch.Tensor, got list"),
    (lambda x: {"seqused_k": [4, 4]}, TypeError, "seqused_k must be a torch.Tensor, got list"),
    (lambda x: {"v": x.to("meta")}, ValueError, "v must be on q's device .*, got meta"),
    (lambda x: {"v": x.half()}, TypeError, "v must be bfloat16 like k, got float16"),
    (lambda x: {"q": x[0]}, ValueError, r"q must be \(batch, .* got shape \(4, 2, 64\) without"),
    (lambda x: {"cu_seqlens_k": ints(x, 0, 4, 8)}, ValueError, "k must be .*with cu_seqlens_k"),
    (lambda x: {"k": x[..., :32]}, ValueError, "k must have q's head dim 64, got 32"),
    (lambda x: {"v": x[:, :3]}, ValueError, r"v must have k's shape \(2, 4, 2\)"),
    (lambda x: {"q": x[:, :, :1]}, ValueError, "k must have a number of heads that divides q's 1"),
    (lambda x: {"q": x[:1]}, ValueError, "k must have batch 1 without page_table, got 2"),
    (lambda x: {"out": x[:1]}, ValueError, r"out must have shape \(2, 4, 2, 64\), got \(1,"),
    (lambda x: {"out": x.float()}, TypeError, "out must be bfloat16 for this q, got float32"),
    (lambda x: {"out": x[:1].expand_as(x)}, ValueError, "out must not overlap itself"),
    (
        lambda x: {"seqused_q": ints(x, 1, 2).long()},
        TypeError,
        "seqused_q must be int32, got int64",
    ),
    (lambda x: {"seqused_k": ints(x, 1)}, ValueError, r"seqused_k must .*\(2,\), got \(1,\)"),
    (lambda x: {"q": x[0], "cu_seqlens_q": ints(x)}, ValueError, "cu_seqlens_q must have shape"),
    (lambda x: {"window": (-1, -1)}, ValueError, "window must .* None for no bound, got"),
    (lambda x: {"page_table": ints(x, 0, 1)}, ValueError, r"page_table must have shape \(2, pages"),
    (
        lambda x: {"page_table": ints(x, [0], [1])},
        ValueError,
        "seqused_k must be given with page_t",
    ),
    (lambda x: {"seqstart_k": ints(x, 1)}, ValueError, r"seqstart_k must .*\(2,\), got \(1,\)"),
    (lambda x: {"sink": x[0, 0, 0]}, ValueError, r"sink must have shape \(heads,\) = \(2,\)"),
    (lambda x: {"batch_invariant": "yes"}, TypeError, "batch_invariant must be a bool"),
    (
        lambda x: {"page_table": ints(x, [0], [2]), "seqused_k": ints(x, 4, 1), "validate": True},
        ValueError,
        r"page_table\[1, 0\] must be from 0 to 1, got 2",
    ),
    (lambda x: {"k": x.half(), "v": x.half()}, TypeError, "k must be bfloat16 like q, or float8"),
    (lambda x: {"q": x.to(FP8)}, TypeError, "k must be float8_e4m3fn like q, or uint8, got bf"),
    (lambda x: each(fp8)(x) | {"out": fp8(x)}, TypeError, "out must be bfloat16 for this q"),
    (lambda x: {"k_descale": x[:, 0, :, 0]}, TypeError, "k_descale must be float32, got bfloat16"),
    (
        lambda x: {"v_descale": x[0, 0, :, 0].float()},
        ValueError,
        r"v_descale .* \(2, 2\), got \(2,",
    ),
    (lambda x: {"variant": "alibi"}, TypeError, "variant must be a Variant or a list of them"),
    (lambda x: {"variant": Alibi(x[0, 0, 0])}, ValueError, r"slopes must have shape \(heads,\)"),
    (lambda x: {"variant": RelativeBias(x[0, 0])}, ValueError, r"table must .* 2 \* r \+ 1\)"),
    (
        lambda x: {"variant": Alibi(x[0, 0, :, 0].to("meta"))},
        ValueError,
        "variant's tensor 0 must be on q's device",
    ),
    (lambda x: {"variant": Sigmoid(), "return_lse": True}, ValueError, "return_lse .* softmax"),
    (lambda x: {"variant": Sigmoid(), "sink": x[0, 0, :, 0]}, ValueError, "sink needs softmax"),
    (lambda x: {"variant": [Sigmoid(), Sigmoid()]}, ValueError, "one weight hook at most, got 2"),
    (lambda x: {"window": 5}, TypeError, r"window must be a \(left, right\) pair"),
    (lambda x: {"window": (1.5, 0)}, TypeError, "window must"),
    (lambda x: {"causal": "no"}, TypeError, "causal must be a bool, got 'no'"),
    (lambda x: {"scale": 0.0}, ValueError, "scale must be positive.*got 0.0"),
    (lambda x: {"scale": float("nan")}, ValueError, "scale must be positive.*got nan"),
    (lambda x: {"scale": x[0, 0, 0, 0]}, TypeError, "scale must be a number"),
    (
        lambda x: {"seqused_k": ints(x, -4, 5), "validate": True},
        ValueError,
        r"seqused_k\[1\] must be at most the request's 4 tokens, got 5",
    ),
    (
        lambda x: {"q": x[0], "cu_seqlens_q": ints(x, 0, 3, 2), "validate": True},
        ValueError,
        r"cu_seqlens_q\[2\] must be from 3 to q's 4 tokens, got 2",
    ),
]


def shifted(x, **starts):
    """Tensors like `x` in one buffer, each from its own request on."""
    buffer = torch.cat([x, x])
    return {name: buffer[start : start + len(x)] for name, start in starts.items()}


#: The reference takes these, but no kernel does.
UNSUPPORTED = [
    (lambda x: {"q_descale": x.new_ones(1).float()}, NotImplementedError, "q_descale .* unless k"),
    (each(lambda x: fp8(x)[..., :56]), NotImplementedError, "q must .* of 16 up to 512, got 56"),
    (each(lambda x: fp8(x.repeat(1, 1, 1, 9))), NotImplementedError, "up to 512, got 576"),
    (lambda x: {"variant": Alibi(x[0, 0, :, 0].double())}, TypeError, "float32 or narrower"),
    (
        lambda x: {"variant": Alibi(x[0, 0, :, 0].clone().requires_grad_()), "deterministic": True},
        NotImplementedError,
        "variant's tensor 0 requires a gradient",
    ),
    (lambda x: {"out": x}, ValueError, "out must not overlap k or v"),
    (lambda x: shifted(x, out=1, v=0), ValueError, "out must not overlap k or v, got"),
    (lambda x: shifted(x, out=0, k=1), ValueError, "out must not overlap k or v, got shared"),
    (lambda x: shifted(x, out=1, q=0), ValueError, "out must not overlap q"),
    (
        lambda x: {"q": (q := x.clone()), "out": q.view(2, 2, 4, 64).transpose(1, 2)},
        ValueError,
        "out must not overlap q, unless it is q",
    ),
    (each(torch.Tensor.float), TypeError, "q must be one of bfloat16, .*, got float32"),
    (each(lambda x: x[..., :60]), NotImplementedError, "q must .* multiple of 8 up to 512, got 60"),
    (lambda x: {"v": x.repeat(1, 1, 1, 9)}, NotImplementedError, "v must .* up to 512, got 576"),
    (lambda x: {"k": x.mT.contiguous().mT}, ValueError, "k must have a last stride of 1"),
    (lambda x: {"v": x.new_ones(2, 4, 2, 68)[..., :64]}, ValueError, "v must .* multiples of 8"),
    (lambda x: {"k": x.new_ones(2, 4, 2, 72)[..., 4:68]}, ValueError, "k must start at a multiple"),
    (lambda x: {"seqused_k": ints(x, 1, 2, 3)[::2]}, ValueError, "seqused_k must be contiguous"),
]


def ids(cases):
    return [message[:40] for _, _, message in cases]


def call(change, device):
    x = torch.ones(2, 4, 2, 64, dtype=torch.bfloat16, device=device)
    return attention(**{"q": x, "k": x, "v": x} | change(x))


@pytest.mark.parametrize(
    ("change", "error", "message"), MEANINGLESS + UNSUPPORTED, ids=ids(MEANINGLESS + UNSUPPORTED)
)
def test_for_a_kernel(target, change, error, message):
    with pytest.raises(error, match=message):
        call(change, target.torch_device)


@pytest.mark.parametrize(("change", "error", "message"), MEANINGLESS, ids=ids(MEANINGLESS))
def test_for_the_reference(change, error, message):
    with pytest.raises(error, match=message):
        call(change, "cpu")


def test_validation_passes_good_lengths():
    out = call(lambda x: {"seqused_k": ints(x, 0, 4), "validate": True}, "cpu")
    assert out.flatten(1).mean(1).tolist() == [0, 1]


def test_gradients_are_never_dropped(target):
    x = torch.ones(1, 4, 2, 64, dtype=torch.bfloat16, device=target.torch_device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="q requires a gradient"):
        attention(forward_ad.make_dual(x, x), x, x)
    rest = *[None] * 10, False, None, None, None, False, "", [], [], [], False
    with pytest.raises(NotImplementedError, match="k requires a gradient"):
        torch.ops.cute_attention.attention_out(x, x.clone().requires_grad_(), x, x.clone(), *rest)


def test_meta_tensors_are_checked():
    with pytest.raises(ValueError, match="k must have q's head dim"):
        call(lambda x: {"k": x[..., :8]}, "meta")
