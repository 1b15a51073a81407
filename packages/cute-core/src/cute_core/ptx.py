"""Inline PTX, for the instructions that kernels here need to spell out."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32
from cutlass._mlir.dialects import llvm

#: A value of the DSL, such as an Int32 or a Float32.
Value: TypeAlias = Any

TYPES: dict[str, Any] = {
    "bool": Boolean,
    "i32": Int32,
    "u32": Uint32,
    "i64": Int64,
    "f32": Float32,
    "float16": cutlass.Float16,
    "bfloat16": cutlass.BFloat16,
}
#: The PTX names of element types.
SUFFIX = {"float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
_CONSTRAINTS = {Boolean: "b", cutlass.Int16: "h", Int32: "r", Uint32: "r", Int64: "l", Float32: "f"}


def asm(
    text: str,
    *inputs: Value,
    returns: Sequence[Any] = (),
    updates: Sequence[Value] = (),
    when: Value = None,
    pure: bool = False,
) -> tuple[Value, ...]:
    """Emit `text` and return its results: new values of the `returns` types, then the `updates`.

    `$0`, `$1`, ... name the results first and the inputs after them. `when` predicates a single
    instruction. Unless `pure`, it keeps its place among memory accesses and other such text.
    """
    outputs: list[Any] = [*returns, *map(type, updates)]
    operands = [Int32(value) if isinstance(value, int) else value for value in inputs]
    if when is not None:
        text = f"@${len(outputs) + len(operands)} {text}"
        operands.append(Boolean(when))
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in outputs]
    constraints += [_CONSTRAINTS[type(value)] for value in operands]
    constraints += [str(tied) for tied in range(len(returns), len(outputs))]
    constraints += [] if pure else ["~{memory}"]
    types = [kind.mlir_type for kind in outputs]
    result = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None,
        [value.ir_value() for value in (*operands, *updates)],
        text,
        ",".join(constraints),
        has_side_effects=not pure,
    )
    if len(outputs) == 1:
        return (outputs[0](result),)
    return tuple(kind(llvm.extractvalue(types[i], result, [i])) for i, kind in enumerate(outputs))


def operands(first: int, count: int) -> str:
    """A braced list of consecutive operands."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def pin(values: Sequence[Value]) -> tuple[Value, ...]:
    """The same values, but the compiler moves neither their making nor their use past here."""
    return asm("", updates=values)


def pack_all(values: Sequence[Value], dtype: str) -> list[Value]:
    """Float32 values rounded to a narrower type, two or four to a register."""
    if dtype.startswith("float8"):
        convert = f"cvt.rn.satfinite.{SUFFIX[dtype]}x2.f32"
        text = f"{{\n.reg .b16 a, b;\n{convert} a, $2, $1;\n{convert} b, $4, $3;\n"
        text, fours = text + "mov.b32 $0, {a, b};\n}", range(0, len(values), 4)
        return [asm(text, *values[i : i + 4], returns=[Int32], pure=True)[0] for i in fours]
    text, pairs = f"cvt.rn.{SUFFIX[dtype]}x2.f32 $0, $2, $1;", range(0, len(values), 2)
    return [asm(text, *values[i : i + 2], returns=[Int32], pure=True)[0] for i in pairs]


def unpack(word: Value, dtype: str) -> tuple[Value, ...]:
    """The two 16-bit numbers in a register, as float32."""
    convert = f"cvt.f32.{SUFFIX[dtype]}"
    text = f"{{\n.reg .b16 a, b;\nmov.b32 {{a, b}}, $2;\n{convert} $0, a;\n{convert} $1, b;\n}}"
    return asm(text, word, returns=[Float32] * 2, pure=True)


def _vector(first: int, count: int) -> tuple[str, str]:
    """The type and the operand of an access to one, two or four 32-bit values."""
    return ("b32", f"${first}") if count == 1 else (f"v{count}.b32", operands(first, count))


def load_global(address: Value, defaults: Sequence[Value], when: Value) -> tuple[Value, ...]:
    """The values at `address`, or unless `when`, the `defaults`."""
    kind, values = _vector(0, len(defaults))
    text = f"ld.global.{kind} {values}, [${len(defaults)}];"
    return asm(text, address, updates=defaults, when=when)


def store_global(address: Value, values: Sequence[Value], when: Value) -> None:
    asm("st.global.{} [$0], {};".format(*_vector(1, len(values))), address, *values, when=when)


def load_shared(address: Value, types: Sequence[Any], when: Value = None) -> tuple[Value, ...]:
    """Unless `when`, zeros."""
    kind, values = _vector(0, len(types))
    text = f"ld.shared.{kind} {values}, [${len(types)}];"
    if when is None:
        return asm(text, address, returns=types)
    return asm(text, address, updates=[kind(0) for kind in types], when=when)


def store_shared(address: Value, values: Sequence[Value], when: Value = None) -> None:
    asm("st.shared.{} [$0], {};".format(*_vector(1, len(values))), address, *values, when=when)
