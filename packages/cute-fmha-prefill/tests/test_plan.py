import itertools
from functools import partial

import pytest

from cute_core import SoftCap, UnsupportedDeviceError
from cute_core.runtime import launch
from cute_core.runtime.gpus import Device
from cute_core.runtime.launch import Plan
from cute_core.runtime.tensors import TensorInfo
from cute_fmha_prefill import ARCHITECTURES, kernel_specs
from cute_fmha_prefill.decode import FmhaDecode
from cute_fmha_prefill.forward import HEAD_DIMS, Attention
from cute_fmha_prefill.forward.plan import plan
from cute_fmha_prefill.forward.spec import FmhaForward

H100 = Device(0, "H100", "sm_90a", 132, 50 << 20)
B200 = Device(0, "B200", "sm_100a", 148, 126 << 20)
WORKSPACE = TensorInfo.contiguous((1 << 40,), "uint8")


def plan_for(q, k, device=H100, workspace=WORKSPACE, **tensors):
    return plan(
        Attention(q=q, k=k, v=k, out=q, causal=True, workspace=workspace, **tensors), device
    )


def launch_for(tokens, heads, device=H100):
    q, k = (TensorInfo.contiguous((2, tokens, n, 128), "bfloat16") for n in (heads, 1))
    return plan_for(q, k, device, workspace=None).launches[0]


@pytest.mark.parametrize("group", [1, 4, 5, 7, 12, 71, 128])
def test_a_decode_step_packs_the_whole_group(group):
    assert launch_for(1, group).grid == 2


@pytest.mark.parametrize("group", [4, 5, 7, 12, 71, 256])
def test_packing_never_costs_a_long_prompt_tiles(group):
    made = launch_for(6144, group)
    assert made.params.scheduler.order.size == 2 * 6144 * group // made.spec.config.tile_m


@pytest.mark.parametrize(
    ("tokens", "heads", "rows"), [(8192, 32, 192), (1024, 256, 192), (1024, 8, 128), (40, 1, 128)]
)
def test_tile_m_is_large_if_there_are_enough_of_them(tokens, heads, rows):
    assert launch_for(tokens, heads).spec.config.tile_m == rows


@pytest.mark.parametrize(
    ("dim", "causal", "tokens", "heads", "rows"),
    [
        (192, True, 1024, 128, 256),
        (192, True, 4096, 128, 256),
        (192, True, 16384, 128, 512),
        (192, False, 1024, 128, 512),
        (192, False, 1024, 2, 256),  # too few large tiles for the SMs
        (128, False, 4096, 32, 512),
        (128, False, 256, 1024, 256),  # half of a large tile would be idle
    ],
)
def test_blackwell_takes_512_rows_unless_that_is_more_work(dim, causal, tokens, heads, rows):
    q, v = (TensorInfo.contiguous((4, tokens, heads, n), "bfloat16") for n in (dim, 128))
    (made,) = plan(Attention(q=q, k=q, v=v, out=v, causal=causal), B200).launches
    assert made.spec.config.tile_rows == rows


def test_at_most_one_cta_for_each_sm():
    assert launch_for(4096, 32).grid == 132


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_pair_of_head_dims_fits_the_budgets(arch):
    fp8, variant = "float8_e4m3fn", SoftCap(1)
    for qk_dim, v_dim, (dtype, kv_dtype) in [
        *itertools.product(HEAD_DIMS, HEAD_DIMS, [("float16", None), ("float16", fp8), (fp8, fp8)]),
        (512, 512, ("float16", fp8)),
        (512, 512, (fp8, fp8)),
    ]:
        shape = {"head_dim": qk_dim, "value_dim": v_dim, "dtype": dtype, "kv_dtype": kv_dtype}
        for spec in kernel_specs(arch, variant=variant, **shape):
            assert spec.block.shared_bytes <= 227 << 10
            if not isinstance(spec, FmhaForward):
                continue
            assert spec.config.kv_stages >= 2
            assert spec.config.q_stages >= spec.config.q_tiles


def test_blackwell_multiplies_whole_swizzle_atoms_of_v():
    fp8 = "float8_e4m3fn"
    types = [("float16", None), ("float16", fp8), (fp8, fp8)]
    for qk_dim, v_dim, (dtype, kv_dtype) in itertools.product(HEAD_DIMS, HEAD_DIMS, types):
        shape = {"head_dim": qk_dim, "value_dim": v_dim, "dtype": dtype, "kv_dtype": kv_dtype}
        for spec in kernel_specs("sm_100a", **shape):
            if isinstance(spec, FmhaForward):
                config = spec.config
                assert 2 * config.channels(config.pv_columns) // config.ctas % config.v_swizzle == 0
                if qk_dim == v_dim and not (config.fp8_cache or config.gathers):
                    assert config.pv_columns == v_dim


def test_unsupported_gpu():
    with pytest.raises(UnsupportedDeviceError, match="no kernel for sm_80; it runs on sm_90a"):
        launch_for(1, 1, H100._replace(arch="sm_80"))


@pytest.mark.filterwarnings("error")
def test_first_use_on_blackwell_warns_once(monkeypatch):
    monkeypatch.setattr(launch, "require_driver", lambda: None)
    monkeypatch.setattr(launch, "context_test", lambda ordinal: None)
    monkeypatch.setattr(launch.cache, "load", lambda spec: None)
    launch._warn_once.cache_clear()
    b200 = H100._replace(arch="sm_100a")
    Plan([launch_for(1, 1)]).bind(H100, [], {})
    with pytest.warns(UserWarning, match="simulated only.*cute-attention selftest") as caught:
        for tokens in (1, 2):
            Plan([launch_for(tokens, 1, b200)]).bind(b200, [], {})
    assert len(caught) == 1


def kernels_of(specs):
    """Such as "decode 8" and "prefill 192"; the combine kernel is left out."""

    def name(spec):
        kind = "prefill" if spec.config.tile_n > 64 else "short"
        kind = "decode" if isinstance(spec, FmhaDecode) else kind
        return (
            "split" if getattr(spec.config, "split_kv", False) else f"{kind} {spec.config.tile_m}"
        )

    return [name(spec) for spec in specs if hasattr(spec, "config")]


@pytest.mark.parametrize(
    ("batch", "tokens", "keys", "kernels"),
    [
        (64, 64, 4096, ["decode 8"]),
        (64, 50, 4096, ["decode 8"]),  # padded to a graph's batch
        (16, 64, 4096, ["decode 16"]),
        (16, 96, 4096, ["decode 24"]),
        (16, 128, 4096, ["decode 32"]),
        (57, 228, 512, ["decode 16"]),
        (57, 228, 8192, ["decode 16", "prefill 128"]),  # four tokens each, or a short chunk
        (1, 128, 1024, ["short 128"]),
        (16, 256, 4096, ["split"]),
        (1, 128, 32768, ["split"]),
        (1, 512, 512, ["short 128"]),
        (1, 512, 8192, ["prefill 128"]),
        (1, 8192, 8192, ["prefill 192"]),
        (65, 2112, 8192, ["decode 16", "prefill 128"]),
        (9, 400, 2048, ["decode 16", "prefill 128"]),
        (9, 400, 32768, ["split"]),  # one of its 96 tiles may be far longer than the others
        (65, 100, 8192, ["split"]),
        (256, 2048, 8192, ["decode 32", "prefill 128"]),  # eight tokens each, or a long chunk
        (128, 700, 4096, ["decode 24", "prefill 128"]),  # drafts of different lengths
        (64, 1024, 8192, ["split"]),  # too many rows for the decode kernel
    ],
)
def test_which_kernels_a_servers_call_takes(batch, tokens, keys, kernels):
    half, ints = (partial(TensorInfo.contiguous, dtype=x) for x in ("bfloat16", "int32"))
    q, k = half((tokens, 32, 128)), half((9999, 16, 8, 128))
    lengths = {"cu_seqlens_q": ints((batch + 1,)), "seqused_k": ints((batch,))}
    lengths |= {"page_table": ints((batch, keys // 16)), "seqstart_k": ints((batch,))}
    planned = plan_for(q, k, **lengths, sink=half((32,)), counter=ints((1,)))
    assert kernels_of(x.spec for x in planned.launches) == kernels
    # Whichever runs first, the others are made ready too.
    prefill, decode = ["prefill 128", "prefill 192"], [f"decode {n}" for n in (8, 16, 24, 32)]
    assert kernels_of(planned.others) == [*prefill, "short 128", "split", *decode]


@pytest.mark.parametrize(
    ("batch", "tokens", "keys", "dim", "tiles"),
    [
        (1, 6, 4096, 128, (6, 8)),
        (4, 8, 4096, 128, (4, 16)),
        (1, 6, 1 << 20, 128, None),  # six readers of so many keys would be bound by L2
        (1, 4, 1 << 20, 128, (2, 16)),
        (64, 4, 1 << 16, 256, (2, 16)),
        (64, 4, 4096, 128, (1, 32)),
        (400, 4, 1024, 128, None),
        (400, 2, 1024, 128, (1, 16)),
        (1, 6, 256, 128, None),
    ],
)
def test_how_many_row_tiles_of_how_many_rows(batch, tokens, keys, dim, tiles):
    q, k = (TensorInfo.contiguous((batch, *n, dim), "bfloat16") for n in ((tokens, 8), (keys, 1)))
    made = plan_for(q, k).launches[0]
    is_step = isinstance(made.spec, FmhaDecode)
    assert ((made.params.row_tiles.value, made.spec.config.tile_m) if is_step else None) == tiles


@pytest.mark.parametrize(("left", "is_split"), [(200, False), (20_000, True)])
def test_a_window_leaves_too_few_keys_to_split(left, is_split):
    q, k = (TensorInfo.contiguous((1, n, 2, 128), "bfloat16") for n in (200, 32768))
    launches = plan_for(q, k, window=(left, 0)).launches
    assert (kernels_of(x.spec for x in launches) == ["split"]) == is_split


@pytest.mark.parametrize("tokens", [16, 100])
def test_the_gangs_on_the_line_lie_evenly_among_the_others(tokens):
    q, k = (TensorInfo.contiguous((1, *n, 128), "bfloat16") for n in ((tokens, 32), (32768, 8)))
    line = plan_for(q, k).launches[0].params.scheduler.line
    gang = line.gang.value
    for taken in range(1, line.all_gangs + 1):
        numbers = [line._spread(worker, taken) for worker in range(line.workers)]
        assert sorted(numbers) == list(range(line.workers))
        assert all(number % gang == worker % gang for worker, number in enumerate(numbers))
        places = [i for i, number in enumerate(numbers[::gang]) if number < taken]
        gaps = {b - a for a, b in itertools.pairwise(places)}
        assert gaps <= {line.all_gangs // taken, -(-line.all_gangs // taken)}


@pytest.mark.parametrize(
    ("device", "dims", "in_all", "eight", "each"),
    [
        (H100, [128], 19e6, 18e6, 2.2e6),
        (H100, [*HEAD_DIMS, 512], 35e6, 36e6, 4.3e6),
        (H100._replace(arch="sm_100a", sm_count=148), [*HEAD_DIMS, 512], 40e6, 70e6, 8.7e6),
    ],
)
def test_the_workspace_is_as_documented_at_any_size(device, dims, in_all, eight, each):
    sizes = [(3, 1 << 20), (5000, 4096)]
    for qk, v, (batch, keys), tokens in itertools.product(dims, dims, sizes, (1, 4, 8, 16)):
        shapes = (tokens, 32, qk), (keys, 8, qk), (keys, 8, min(v, 256)), (tokens, 32, min(v, 256))
        infos = (TensorInfo.contiguous((batch, *x), "bfloat16") for x in shapes)
        call = Attention(
            **dict(zip(("q", "k", "v", "out"), infos, strict=True)), workspace=WORKSPACE
        )
        for invariant, bound in ((False, in_all), (True, eight + max(batch - 8, 0) * each)):
            planned = plan(call.replace(batch_invariant=invariant), device)
            assert 0 < planned.workspace_bytes <= bound
