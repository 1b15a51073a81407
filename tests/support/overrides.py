"""Overrules the planners, to reach with small inputs what only large ones would.

The kernel tests' private names are here. The `target` fixture forgets the plans that they leave.
"""

from dataclasses import replace

from cute_core.attention.invariant.segments import Segments
from cute_core.fast_math import Divisor
from cute_core.operation import forget_plans
from cute_fmha_prefill import decode
from cute_fmha_prefill.decode import heuristics as decode_heuristics
from cute_fmha_prefill.decode import plan as decode_plan
from cute_fmha_prefill.decode import spec as decode_spec
from cute_fmha_prefill.forward import invariant as prefill_invariant
from cute_fmha_prefill.forward import plan as prefill_plan
from cute_mla_decode import heuristics as mla_heuristics
from cute_mla_decode.dense import invariant as mla_invariant
from cute_mla_decode.dense import plan as mla_plan
from cute_mla_decode.sparse import plan as sparse_plan

#: For each operation, the module whose `kernel_spec` chooses its kernel.
_PLANS = {"attention": prefill_plan, "mla_decode": mla_plan, "sparse_mla": sparse_plan}


def _patch(monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    forget_plans()


def _record_plans(monkeypatch, planner):
    plans, usual = [], planner.plan

    def recorded(*arguments):
        plans.append(usual(*arguments))
        return plans[-1]

    _patch(monkeypatch, planner, "plan", recorded)
    return plans


def avoid_decode_kernel(monkeypatch):
    """Leave decode steps to the prefill kernels, which get them in short mixed batches too."""
    for name in ("plan_step", "plan_short_requests"):
        _patch(monkeypatch, decode, name, lambda *_: None)


def tune_decode(monkeypatch, arch, **fields):
    """Replace these fields of the decode kernel's heuristics."""
    tuned = decode_heuristics.HEURISTICS
    monkeypatch.setitem(tuned, arch, tuned[arch]._replace(**fields))
    forget_plans()


def choose_decode_tile(monkeypatch, rows):
    """Steps take the decode kernel of so many `rows`, in as many row tiles as they need."""
    _patch(monkeypatch, decode_plan, "tile_rows", lambda *_: rows)


def change_decode_configs(monkeypatch, **fields):
    usual = decode_spec.configs
    _patch(
        monkeypatch, decode_spec, "configs", lambda *x: [replace(c, **fields) for c in usual(*x)]
    )


def run_steps_beside(monkeypatch, beside):
    """Whether a mixed batch's decode steps get the decode kernel, or all gets the split-KV one."""
    _patch(monkeypatch, prefill_plan, "may_split", lambda *_: True)
    _patch(monkeypatch, prefill_plan, "has_long_prefill", lambda *_: beside)


def split_keys(monkeypatch, splits):
    """Whether `attention` takes the split-KV prefill kernel or the plain one, even for few rows."""
    avoid_decode_kernel(monkeypatch)
    _patch(monkeypatch, prefill_plan, "may_split", lambda *_: splits)


def prefer_tile(monkeypatch, large):
    """Overrule the choice between the usual tile and the large one."""
    _patch(monkeypatch, prefill_plan, "faster_tile", lambda *configs: configs[large])
    _patch(monkeypatch, prefill_plan, "is_short", lambda *_: False)


def choose_tiles(monkeypatch, large):
    """The plain prefill kernel, with this tile."""
    prefer_tile(monkeypatch, large)
    split_keys(monkeypatch, False)


def shorten_segments(monkeypatch, doublings=2):
    """With `batch_invariant`: four segments of one key block, two of two, and the rest of four.

    Without `doublings`, all have one block.
    """
    segments = Segments(Divisor.of(1), per_octave=2, doublings=doublings)
    for module in (prefill_invariant, mla_invariant):
        _patch(monkeypatch, module, "segments_of", lambda *_: segments)


def forbid_narrow_tiles(monkeypatch):
    """Small latent calls then get the kernels of large ones."""
    tuned = mla_heuristics.HEURISTICS
    for arch in tuned:
        monkeypatch.setitem(tuned, arch, tuned[arch]._replace(narrowings=()))
    forget_plans()


def change_config(monkeypatch, operation, **fields):
    """Replace these fields in whichever kernel the operation chooses."""
    usual = _PLANS[operation].kernel_spec

    def changed(*arguments, **options):
        spec = usual(*arguments, **options)
        return replace(spec, config=replace(spec.config, **fields))

    _patch(monkeypatch, _PLANS[operation], "kernel_spec", changed)


def record_attention_plans(monkeypatch):
    """A list that gets each plan that is made."""
    return _record_plans(monkeypatch, prefill_plan.ATTENTION)


def record_latent_plans(monkeypatch, sparse=False):
    return _record_plans(monkeypatch, sparse_plan.SPARSE_MLA if sparse else mla_plan.MLA_DECODE)
