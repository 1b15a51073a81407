import pytest
import torch

import triton_paged_metadata as indexer
from support.indexer import FP8, int32, padded, paged_inputs, ragged_inputs
from support.interpreter import kernel_device

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PAGED, RAGGED, TOPK = "paged_mqa_logits", "mqa_logits", "topk_indices"
SCHEDULE, CSR = "get_paged_mqa_logits_metadata", "page_table_from_csr"
KEYS, LATENT = "append_indexer_cache", "append_mla_cache"


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def good(name):
    two = int32([1, 2], DEVICE)
    if name == PAGED:
        names = "q kv_cache weights context_lens page_table schedule max_context_len"
        return dict(zip(names.split(), paged_inputs([70, 9], 2, device=DEVICE), strict=True))
    if name == RAGGED:
        inputs = ragged_inputs([0, 3], [9, 7], 9, device=DEVICE)
        return dict(zip(["q", "k", "k_scale", "weights", "starts", "ends"], inputs, strict=True))
    return {
        SCHEDULE: {"context_lens": two, "block_size": 64, "num_sms": 2},
        TOPK: {"logits": zeros(2, 9), "lengths": two, "k": 4},
        CSR: {"indptr": two, "indices": two, "width": 3},
        KEYS: {"cache": zeros(2, 4, 1, 132, dtype=torch.uint8), "k": zeros(2, 128), "slots": two},
        LATENT: {"cache": zeros(2, 4, 656, dtype=torch.uint8), "kv": zeros(2, 576), "slots": two},
    }[name]


def call(name, changes, module=indexer, **options):
    """A change is a new value, or a function of the old one."""
    arguments = good(name)
    for key, change in changes.items():
        arguments[key] = change(arguments.get(key)) if callable(change) else change
    return getattr(module, name)(**arguments, **options)


def shifted(x):
    return x.new_zeros(x.numel() + 1)[1:].view(x.shape)


def spread(x):
    return x.new_zeros(*x.shape, 2)[..., 0]


def learnt(x):
    return x.requires_grad_()


def entry(at, value):
    def change(x):
        x[at] = value
        return x

    return change


NO_MEANING = [
    (
        SCHEDULE,
        {"context_lens": [1, 2]},
        TypeError,
        "context_lens must be a torch.Tensor, got list",
    ),
    (SCHEDULE, {"context_lens": torch.Tensor.long}, TypeError, "be torch.int32, got torch.int64"),
    (SCHEDULE, {"context_lens": lambda x: x[:, None][:, :0]}, ValueError, "have a last column"),
    (SCHEDULE, {"num_sms": 0}, ValueError, "num_sms must be from 1 to .*, got 0"),
    (SCHEDULE, {"block_size": 64.0}, TypeError, "block_size must be an int, got float"),
    (SCHEDULE, {"out": lambda _: zeros(2, 2).int()}, ValueError, r"shape \(3, 2\), got \(2, 2\)"),
    (PAGED, {"q": torch.Tensor.bfloat16}, TypeError, "q must be torch.float8_e4m3fn"),
    (PAGED, {"q": lambda x: x[0]}, ValueError, r"shape \(batch, tokens, heads, dim\)"),
    (PAGED, {"kv_cache": lambda x: x[..., :128]}, ValueError, "kv_cache must have shape"),
    (PAGED, {"kv_cache": padded}, ValueError, "kv_cache must have contiguous pages"),
    (PAGED, {"weights": lambda x: x[:2]}, ValueError, r"weights must have shape \(4, 32\)"),
    (PAGED, {"weights": lambda x: x.to("meta")}, ValueError, "weights must be on .* got meta"),
    (PAGED, {"weights": torch.Tensor.to_sparse}, TypeError, "plain strided"),
    (PAGED, {"context_lens": lambda x: x[:, None]}, ValueError, r"\(2, 2\) or \(2,\), got \(2, 1"),
    (PAGED, {"page_table": lambda x: x[:1]}, ValueError, "page_table must have shape"),
    (PAGED, {"schedule": lambda x: x[:1]}, ValueError, "at least two rows"),
    (PAGED, {"schedule": None}, TypeError, "schedule must be a torch.Tensor"),
    (PAGED, {"max_context_len": -1}, ValueError, "max_context_len must be from 0"),
    (PAGED, {"clean": "no"}, TypeError, "clean must be a bool"),
    (PAGED, {"out": lambda _: zeros(73).expand(4, 73)}, ValueError, "out must not overlap itself"),
    (RAGGED, {"k": lambda x: x[:, :64]}, ValueError, r"k must have shape \(keys, 128\)"),
    (RAGGED, {"k_scale": lambda x: x[1:]}, ValueError, "k_scale must have shape"),
    (RAGGED, {"ends": lambda x: x[1:]}, ValueError, "ends must have shape"),
    (RAGGED, {"max_keys": [3]}, TypeError, "max_keys must be an int"),
    (TOPK, {"logits": torch.Tensor.half}, TypeError, "logits must be torch.float32"),
    (TOPK, {"lengths": lambda x: x.expand(2, 2)}, ValueError, "lengths must have 2 entries"),
    (TOPK, {"k": True}, TypeError, "k must be an int, got bool"),
    (TOPK, {"page_size": 64}, ValueError, "page_size must come with page_table"),
    (TOPK, {"page_table": lambda _: zeros(2, 1).int()}, TypeError, "page_size must be an int"),
    (TOPK, {"page_table": lambda _: zeros(3, 1).int()}, ValueError, "rows that divides 2, got 3"),
    (CSR, {"indptr": lambda x: x[:0]}, ValueError, r"indptr must have shape \(batch \+ 1,\)"),
    (KEYS, {"slots": torch.Tensor.float}, TypeError, "slots must be torch.int32 or torch.int64"),
    (KEYS, {"k": lambda x: x.to(FP8)}, TypeError, "k must be torch.bfloat16"),
    (KEYS, {"cache": lambda x: x[:1].expand(2, 4, 1, 132)}, ValueError, "not overlap itself"),
    (KEYS, {"k": learnt}, NotImplementedError, "k requires a gradient"),
    (LATENT, {"kv": lambda x: (x,)}, TypeError, "a tensor or a .* pair"),
    (LATENT, {"kv": lambda x: (x[:, :512], x[:, 512:].half())}, TypeError, "rotary part must be"),
    (LATENT, {"kv": learnt}, NotImplementedError, "kv requires a gradient"),
    (LATENT, {"cache": torch.Tensor.half}, ValueError, "cache must have shape .*576"),
    (
        LATENT,
        {"cache": lambda x: x[..., :576].half(), "power_of_two_scales": True},
        ValueError,
        "power_of_two_scales must go with an FP8 cache",
    ),
]
NO_KERNEL = [
    (PAGED, {"q": torch.Tensor.double}, TypeError, "q must be torch.float8_e4m3fn, got"),
    (PAGED, {"q": shifted}, ValueError, "q must start at a multiple of 16 bytes"),
    (PAGED, {"q": lambda x: padded(x, 8)}, ValueError, "others that are multiples of 16"),
    (PAGED, {"kv_cache": shifted}, ValueError, "kv_cache must start at a multiple of 16"),
    (PAGED, {"kv_cache": lambda x: x[:, :48]}, NotImplementedError, "page size among .*, got 48"),
    (PAGED, {"page_table": spread}, ValueError, "page_table must have a last stride of 1"),
    (PAGED, {"weights": learnt}, NotImplementedError, "weights requires a gradient"),
    (RAGGED, {"k": shifted}, ValueError, "k must start at a multiple of 16"),
    (RAGGED, {"q": lambda x: x[..., :96], "k": lambda x: x[:, :96]}, NotImplementedError, "got 96"),
    (
        RAGGED,
        {"q": lambda _: zeros(2, 129, 128, dtype=FP8), "weights": lambda _: zeros(2, 129)},
        NotImplementedError,
        "q must have 1 to 128 heads, got 129",
    ),
    (TOPK, {"k": 8193}, NotImplementedError, "k must be at most 8192"),
    (TOPK, {"logits": spread}, ValueError, "logits must have a last stride of 1"),
    (KEYS, {"cache": shifted}, ValueError, "cache must start at a multiple of 4"),
    (LATENT, {"cache": lambda x: padded(x, 2)}, ValueError, "others that are multiples of 4"),
]
TABLE = {"page_table": lambda _: int32([[0, 5], [3, -1]], DEVICE), "page_size": 1}
BAD_VALUES = [
    (PAGED, {"context_lens": entry(1, 74)}, r"context_lens\[1\] must be at most 73, got 74"),
    (PAGED, {"page_table": entry((0, 1), 7)}, r"page_table\[0, 1\] must be from 0 to 6, got 7"),
    (RAGGED, {"starts": entry(0, -1)}, r"starts\[0\] must be from 0 to 9, got -1"),
    (RAGGED, {"max_keys": 8}, r"ends\[0\] must be at most 8, got 9"),
    (TOPK, {"starts": lambda _: int32([0, 8], DEVICE)}, r"lengths\[1\] must be at most 1, got 2"),
    (TOPK, TABLE, r"page_table\[1, 1\] must be from 0 to"),
    (CSR, {"indptr": lambda x: x.flip(0)}, r"indptr\[1\] must be from 2 to 2, got 1"),
    (KEYS, {"slots": entry(1, 8)}, r"slots\[1\] must be from -1 to 7, got 8"),
    (LATENT, {"slots": entry(1, 1)}, r"slots\[1\] must differ from the earlier ones, got 1"),
]


def test_the_reference_names_what_has_no_meaning():
    for name, changes, error, message in NO_MEANING:
        with pytest.raises(error, match=message):
            call(name, changes, indexer.reference)


@pytest.mark.parametrize(("name", "changes", "error", "message"), NO_MEANING + NO_KERNEL)
def test_bad_arguments(name, changes, error, message):
    with pytest.raises(error, match=message), kernel_device():
        call(name, changes)


@pytest.mark.parametrize(("name", "changes", "message"), BAD_VALUES)
def test_validate_names_the_entry(name, changes, message):
    call(name, {}, validate=True)
    with pytest.raises(ValueError, match=message):
        call(name, changes, validate=True)


def test_other_devices_are_refused():
    with pytest.raises(NotImplementedError, match="CUDA device or the CPU, got meta"):
        call(TOPK, {"logits": lambda x: x.to("meta")})


def test_autograd_hears_of_a_write():
    out = zeros(2, 9)
    product = (zeros(2, 9).requires_grad_() * out).sum()
    with kernel_device():
        call(RAGGED, {}, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
