"""Sixteen floats as one numba value, with NumPy's arithmetic lane by lane.

LLVM does not vectorise a loop that tracks minima together with their positions, so the scans spell
their vectors out. The IR is portable: LLVM lowers it to the host's own registers.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 16


def padded(n: int) -> int:
    """The row length that a scan needs for `n` columns."""
    return -(-n // WIDTH) * WIDTH


class _Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Lanes({dtype})")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Any) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, WIDTH))


def _as_lanes(context: Any, builder: Any, value: Any, given: Any, lanes: _Lanes) -> Any:
    if given == lanes:
        return value
    value = context.cast(builder, value, given, lanes.dtype)
    first = builder.insert_element(context.get_value_type(lanes)(None), value, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, WIDTH)(None))


def _call(builder: Any, name: str, result: Any, *args: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    name = f"llvm.{name}.v{WIDTH}{args[0].type.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, **flags)


def _define(function: Any, count: int, emit: Callable[..., Any]) -> None:
    """Teach numba a function of `count` arguments. The first is lanes, the second lanes or not."""

    def unary(a: Any) -> Any:
        return a if isinstance(a, _Lanes) else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given, lanes = zip(args, signature.args, strict=True), signature.return_type
        return emit(builder, *(_as_lanes(context, builder, *arg, lanes) for arg in given))

    type_callable(function)(lambda _: unary if count == 1 else lambda a, b: unary(a))
    lower_builtin(function, _Lanes, *[types.Any] * (count - 1))(lower)


def _choice(comparison: str) -> Callable[..., Any]:
    """The first if it compares so with the second, and else, as for NaN, the second."""
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


_define(operator.add, 2, lambda builder, a, b: builder.fadd(a, b))
_define(operator.sub, 2, lambda builder, a, b: builder.fsub(a, b))
_define(operator.mul, 2, lambda builder, a, b: builder.fmul(a, b))
_define(operator.truediv, 2, lambda builder, a, b: builder.fdiv(a, b))
_define(operator.pow, 2, lambda builder, a, b: _call(builder, "pow", a.type, a, b))
_define(math.sqrt, 1, lambda builder, a: _call(builder, "sqrt", a.type, a))
_define(abs, 1, lambda builder, a: _call(builder, "fabs", a.type, a))
_define(min, 2, _choice("<"))
_define(max, 2, _choice(">"))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any]:
    vector = context.get_value_type(_Lanes(signature.args[0].dtype))
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), vector.as_pointer()), vector


@intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """`array.flat[start : start + WIDTH]` of a contiguous array, unchecked."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, vector = _address(context, builder, signature, args)
        return builder.load(address, align=4, typ=vector)

    return _Lanes(array.dtype)(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, start: Any, lanes: Any) -> Any:
    """`array.flat[start : start + WIDTH] = lanes`, unchecked."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args)[0], align=4)

    return types.void(array, types.intp, _Lanes(array.dtype)), emit


@intrinsic
def splat(_: Any, value: Any, like: Any) -> Any:
    """`value` in every lane, with the precision of the array `like`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _as_lanes(context, builder, args[0], signature.args[0], signature.return_type)

    return _Lanes(like.dtype)(like.dtype, like), emit


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`where(a < b, then, otherwise)`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", args[0], args[1]), args[2], args[3])

    return a(a, a, a, a), emit


@intrinsic
def smallest(_: Any, lanes: Any) -> Any:
    """The least lane. There must be no NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "vector.reduce.fmin", args[0].type.element, *args, fastmath=("nnan",))

    return lanes.dtype(lanes), emit


@intrinsic
def at_most(_: Any, a: Any, b: Any) -> Any:
    """An integer whose bit `k` says whether `a[k] <= b[k]`, or `a[k] <= b` for a number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        limit = _as_lanes(context, builder, args[1], *signature.args[::-1])
        bits = builder.bitcast(builder.fcmp_ordered("<=", args[0], limit), ir.IntType(WIDTH))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(a, b), emit


@intrinsic
def bit_count(_: Any, bits: Any) -> Any:
    """The number of bits that are set."""
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(*args)
