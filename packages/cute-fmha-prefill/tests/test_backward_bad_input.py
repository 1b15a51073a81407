"""`attention_backward` raises before any launch, and the message names the argument."""

import pytest
import torch

from cute_fmha_prefill import attention_backward
from support.attention import make_qkv

pytestmark = pytest.mark.launches_nothing

#: What to replace in a good call, and the error.
CASES = [
    ("workspace", lambda t: t["workspace"][:-1], ValueError, "be uint8 with one axis, of at least"),
    ("workspace", lambda t: t["workspace"].view(torch.int32), ValueError, "be uint8"),
    ("workspace", lambda t: t["workspace"].repeat(2)[::2], ValueError, "be contiguous"),
    ("workspace", lambda t: t["workspace"].repeat(2)[4:], ValueError, "start at a multiple of 16"),
    ("lse", lambda t: None, TypeError, "be the forward pass's"),
    ("grad_out", lambda t: t["grad_out"].float(), TypeError, "be bfloat16"),
    ("grad_q", lambda t: t["grad_q"].half(), TypeError, "be bfloat16"),
    ("grad_k", lambda t: t["grad_q"].clone(), ValueError, "have shape"),
    ("grad_lse", lambda t: t["lse"][:, 1:], ValueError, "have lse's shape"),
    ("grad_sink", lambda t: t["lse"][0, 0], ValueError, "be None without sink"),
    ("grad_q", lambda t: t["grad_out"], ValueError, "not overlap grad_out"),
    ("grad_v", lambda t: t["grad_k"], ValueError, "not overlap grad_k"),
    ("deterministic", lambda t: "yes", TypeError, "be a bool"),
]


@pytest.mark.parametrize(
    ("name", "change", "error", "wanted"), CASES, ids=[f"{x[0]} must {x[3]}" for x in CASES]
)
def test_bad_arguments(target, name, change, error, wanted):
    q, k, v = make_qkv(target, (1, 8), (1, 9), heads=(2, 1))
    given = {"q": q, "k": k, "v": v, "out": q.clone()}
    given |= {f"grad_{name}": x.clone() for name, x in given.items()}
    given["lse"] = q[..., 0].float()
    size = attention_backward(**given, workspace=None)
    given["workspace"] = q.new_empty(size, dtype=torch.uint8)
    with pytest.raises(error, match=f"^{name} must {wanted}"):
        attention_backward(**given | {name: change(given)})
