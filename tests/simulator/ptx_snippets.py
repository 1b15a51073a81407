"""Wraps a few lines of PTX into a kernel."""

import itertools

import numpy as np

from ptxsim import Launch, TensorMap, extent_of

_labels = itertools.count()


def kernel(body, *, threads=32, grid=1, cluster=1, target="sm_90a", tensors=(), **arguments):
    """A launch of `body`, in which each keyword argument is a 64-bit register of that name.

    `tid`, `lane`, `warp`, `cta` and `smem` (64 KiB) are set; `%r`, `%d`, `%h` and `%p` are spare
    32-, 64-, 16- and 1-bit registers. `tensors` are the arrays behind tensor maps.
    """
    parameters, loads = [], []
    for name, value in arguments.items():
        if isinstance(value, TensorMap):
            parameters.append(f".param .align 64 .b8 {name}_[128]")
            loads.append(f"mov.b64 {name}, {name}_; cvta.param.u64 {name}, {name};")
        else:
            parameters.append(f".param .u64 {name}_")
            loads.append(f"ld.param.u64 {name}, [{name}_];")
    ptx = f""".version 8.7
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 dynamic[];
.visible .entry snippet({", ".join(parameters)})
{f".reqnctapercluster {cluster}" if cluster > 1 else ""}
{{
.reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<80>; .reg .b64 %d<16>;
.reg .b32 tid, lane, warp, cta, smem; .reg .b64 {", ".join([*arguments, "unused"])};
mov.u32 tid, %tid.x; mov.u32 lane, %laneid; shr.u32 warp, tid, 5; mov.u32 cta, %ctaid.x;
mov.u32 smem, dynamic; {" ".join(loads)}
{body}
ret;
}}
"""
    extents = [extent_of(tensor) for tensor in tensors]
    shapes = (grid, 1, 1), (threads, 1, 1), (cluster, 1, 1)
    return Launch(ptx, list(arguments.values()), *shapes, 64 << 10, extents)


def only(condition, body):
    """`body`, for the threads in which a comparison such as `eq tid, 0` holds."""
    test, operands = condition.split(" ", 1)
    label = f"skip{next(_labels)}"
    return f"setp.{test}.u32 %p7, {operands}; @!%p7 bra {label};\n{body}\n{label}:\n"


def wait(barrier, parity=0):
    poll = f"mbarrier.try_wait.parity.shared.b64 done, [{barrier}], {parity};"
    return f"{{ .reg .pred done; again: {poll} @!done bra again; }}\n"


def init(barrier, count):
    """Initialise an mbarrier, and make it known to the whole cluster."""
    return only("eq tid, 0", f"mbarrier.init.shared.b64 [{barrier}], {count};") + (
        "fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;\n"
    )


def expect(barrier, size):
    return f"mbarrier.arrive.expect_tx.shared.b64 _, [{barrier}], {size};\n"


def put(*registers, to="out"):
    """Store registers as this thread's row of an array of 32-bit words."""
    row = "mov.u32 %r79, %ntid.x; mad.lo.u32 %r79, cta, %r79, tid;"
    row += f"mad.wide.u32 %d15, %r79, {4 * len(registers)}, {to};"
    return row + "".join(f"st.global.b32 [%d15+{4 * i}], {r};" for i, r in enumerate(registers))


def words(*shape):
    return aligned(np.zeros(shape, np.uint32))


def aligned(values):
    """A copy on a 128-byte boundary, as an allocation on a GPU is."""
    raw = np.empty(values.nbytes + 128, np.uint8)
    start = -raw.ctypes.data % 128
    copy = raw[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy
