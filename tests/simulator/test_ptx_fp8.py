"""Conversions to and from FP8, against PyTorch's, for every code and every tie."""

import numpy as np
import pytest
import torch
from ptx_snippets import aligned, kernel, put, words

FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def decoded(kind):
    return torch.arange(256).to(torch.uint8).view(FORMATS[kind]).float().numpy()


def convert(run, text, pairs):
    """`text` turns %r0 and %r1, a row of `pairs`, into %r2."""
    padded = np.resize(pairs, (-(-len(pairs) // 256) * 256, 2))
    out = words(len(padded))
    body = f"""mad.lo.u32 %r0, cta, 256, tid; mad.wide.u32 %d0, %r0, 8, pairs;
        ld.global.v2.b32 {{%r0, %r1}}, [%d0]; {text} {put("%r2")}"""
    run(kernel(body, threads=256, grid=len(out) // 256, pairs=aligned(padded), out=out))
    return out[: len(pairs)]


@pytest.mark.parametrize("source", ["f32", "f16x2"])
@pytest.mark.parametrize("kind", FORMATS)
def test_narrowing_rounds_to_even_and_saturates(run, kind, source):
    dtype = np.float32 if source == "f32" else np.float16
    exact = np.unique(decoded(kind)[np.isfinite(decoded(kind))])
    ties = ((exact[:-1] + exact[1:]) / 2).astype(dtype)
    beside = [np.nextafter(ties, dtype(direction)) for direction in (-np.inf, np.inf)]
    special = [-0.0, 65504, -65504, np.inf, -np.inf, np.nan]
    values = np.concatenate([exact, ties, *beside, special]).astype(dtype).astype(np.float32)
    pairs = np.stack([values, values[::-1]], axis=1)
    text = f"cvt.rn.satfinite.{kind}x2.f32 %h0, %r0, %r1;"
    if source == "f16x2":
        text = f"cvt.rn.f16x2.f32 %r2, %r0, %r1; cvt.rn.satfinite.{kind}x2.f16x2 %h0, %r2;"
    out = convert(run, text + "cvt.u32.u16 %r2, %h0;", pairs)
    clamped = torch.from_numpy(pairs.clip(exact[0], exact[-1]))
    codes = np.where(np.isnan(pairs), 0x7F, clamped.to(FORMATS[kind]).view(torch.uint8).int())
    assert out.tolist() == (codes[:, 0] << 8 | codes[:, 1]).tolist()


@pytest.mark.parametrize("kind", FORMATS)
def test_widening_is_exact(run, kind):
    codes = np.stack([np.arange(256), np.arange(256)[::-1]], axis=1).astype(np.uint32)
    text = f"mad.lo.u32 %r2, %r1, 256, %r0; cvt.u16.u32 %h0, %r2; cvt.rn.f16x2.{kind}x2 %r2, %h0;"
    out = convert(run, text, codes).view(np.float16).reshape(-1, 2)
    np.testing.assert_array_equal(out, decoded(kind)[codes])
