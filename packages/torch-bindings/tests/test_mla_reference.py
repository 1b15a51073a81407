"""The latent references against formulas written separately."""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention

from cute_attention import merge_states, mla_decode
from support.latent import FP8, paginate


def test_against_sdpa_with_the_sink_as_a_key_of_no_value():
    torch.manual_seed(0)
    requests, q = [torch.randn(n, 576) for n in (50, 7)], torch.randn(2, 3, 4, 576).double()
    (cache, table), sink = paginate(requests, 16), torch.tensor([-1.0, 0, 2, 5])
    descale, lengths = torch.tensor([0.5, 2.0]), torch.tensor([50, 7], dtype=torch.int32)
    options = {"causal": True, "scale": 0.05, "kv_descale": descale, "out_scale": 3, "sink": sink}
    out, lse = mla_decode(q, cache.double(), table, lengths, return_lse=True, **options)
    for i, keys in enumerate(requests):
        keys = torch.cat([keys.double() * descale[i], torch.zeros(1, 576)])
        visible = torch.ones(3, len(keys)).tril(len(keys) - 4).bool()
        bias = torch.zeros(4, 3, len(keys)).double().masked_fill(~visible, -math.inf)
        bias[..., -1] = sink[:, None]
        rows = q[i].transpose(0, 1)
        expected = scaled_dot_product_attention(rows, keys, keys[:, :512], bias, scale=0.05)
        torch.testing.assert_close(out[i], 3 * expected.transpose(0, 1))
        torch.testing.assert_close(lse[i], (0.05 * rows @ keys.T + bias).logsumexp(-1).T)


def test_fp8_gives_bf16():
    q, cache = torch.randn(2, 1, 4, 576).to(FP8), torch.randn(2, 9, 576).to(FP8)
    expected = mla_decode(q.float(), cache.float()).bfloat16()
    assert torch.equal(mla_decode(q, cache.view(torch.uint8)), expected)


def test_merging_halves_gives_the_whole():
    q, keys = torch.randn(2, 1, 4, 576).double(), torch.randn(2, 30, 576).double()
    halves = [mla_decode(q, part, return_lse=True) for part in keys.split([11, 0, 19], dim=1)]
    merged = merge_states(*zip(*halves, strict=True), return_lse=True)
    torch.testing.assert_close(merged, mla_decode(q, keys, return_lse=True))


def test_gradients():
    torch.manual_seed(0)
    q, keys = (torch.randn(*s, 576).double().requires_grad_() for s in ((1, 3, 1), (1, 2)))
    sink = torch.zeros(1)

    def call(q, keys):
        out, lse = mla_decode(q, keys, causal=True, sink=sink, return_lse=True)
        return merge_states([out, 2 * out], [lse, -lse])

    assert torch.autograd.gradcheck(call, (q, keys), fast_mode=True)
