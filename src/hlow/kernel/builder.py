"""Builds kernel IR. A pure operation is made once, and outside every loop that it does not depend on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hlow.hlo.ir import Node
from hlow.kernel.ir import (
    BOOL,
    F32,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Block,
    Function,
    If,
    Loop,
    Operand,
    Type,
    Unit,
    Value,
)
from hlow.kernel.lanes import Lanes, leading_lanes, literal_lanes, mask_lanes, wrapped

# For `Builder.op`. All operands and the result have one type. Shifts by the width or more, and integer
# division by zero or with overflow, are undefined. `fma` rounds once; `muladd` does where that is fast.
# `fmin` and `fmax` give their second operand if either is NaN or both are zero.
FLOAT_OPS = {"fdiv", "fneg", "fabs", "sqrt", "copysign", "fma", "muladd", "fmin", "fmax"}
FLOAT_OPS |= {"floor", "ceil", "ftrunc", "roundeven"}
INTEGER_OPS = {"sdiv", "udiv", "srem", "urem", "and", "or", "xor", "shl", "lshr", "ashr", "ctpop", "ctlz"}
INTEGER_OPS |= {"smin", "smax", "umin", "umax"}
NUMBER_OPS = {"add", "sub", "mul"}

_RIGHT_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "or": 0, "xor": 0, "shl": 0, "lshr": 0, "ashr": 0, "udiv": 1}
_FOLD = {"add": int.__add__, "sub": int.__sub__, "mul": int.__mul__, "and": int.__and__, "or": int.__or__}
_FOLD_COMPARISON = {"lt": int.__lt__, "le": int.__le__, "gt": int.__gt__, "ge": int.__ge__}


def _folded(function: Callable[[int, int], int], x: Value, y: Value) -> list[int] | None:
    """The function of each pair of lanes, if these are constant vectors of integers."""
    if "vector" in (x.op, y.op) and (left := literal_lanes(x)) and (right := literal_lanes(y)):
        return [int(function(*pair)) for pair in zip(left, right)]
    return None


class Variable:
    """A mutable local, which ends up in a register."""

    def __init__(self, builder: Builder, type: Type) -> None:
        self.type = type
        self._builder = builder
        self._slot = builder.local(type)

    def get(self) -> Value:
        return self._builder.effect("get", self.type, self._slot)

    def set(self, value: Operand) -> None:
        self._builder.effect("set", VOID, self._slot, self._builder.coerce(value, self.type))


def get_all(variables: Sequence[Variable]) -> list[Value]:
    return [variable.get() for variable in variables]


def set_all(variables: Sequence[Variable], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values):
        variable.set(value)


class Builder:
    def __init__(self, unit: Unit, name: str, parameters: Sequence[Type], result: Type = VOID) -> None:
        self.unit = unit
        self.machine = unit.machine
        self.origin: Node | None = None  # the instruction that new values compute a part of
        self.block = self._root = Block(None, conditional=False)
        self.function = Function(unit.unique_name(name), result, self._root)
        self.function.parameters = [
            Value(self, "parameter", t, (), n, self._root) for n, t in enumerate(parameters)
        ]
        self.parameters = self.function.parameters
        self._known: dict[tuple[Any, ...], Value] = {}
        self.math_uses: Counter[tuple[object, Type]] = Counter()  # for `math.calls`
        self.encodings: dict[tuple[Value, Any], Value] = {}  # what `formats` decoded each value from
        self._blocks = [self._root]
        unit.builders.append(self)

    def discard(self) -> None:
        """Cuts the links that run in circles. Neither this nor its function's body is of use after."""
        for block in self._blocks:
            del block.statements, block.floor
        vars(self).clear()

    @property
    def needs_nan_bits(self) -> bool:
        """Whether a NaN's sign and payload must survive being held in a wider type."""
        return False

    # Placement

    def pure(self, op: str, type: Type, args: tuple[Value, ...], detail: Any = None) -> Value:
        key = (op, type, args, detail)
        known = self._known.get(key)
        if known is not None and known.block.is_open:
            return known
        block = self.block.floor
        for arg in args:
            assert arg.block.is_open, f"{op} uses a {arg.op} from a block that has ended"
            if arg.block.depth > block.depth:
                block = arg.block
        value = self._known[key] = Value(self, op, type, args, detail, block)
        block.statements.append(value)
        return value

    def effect(self, op: str, type: Type, *args: Value, detail: Any = None) -> Value:
        value = Value(self, op, type, args, detail, self.block)
        self.block.statements.append(value)
        return value

    def mark(self) -> Value:
        """This point in the program. A load `since` it promises that the memory has not changed."""
        return Value(self, "mark", VOID, (), None, self.block)

    # Values

    def _literal(self, op: str, type: Type, detail: Any, identity: Any) -> Value:
        key = (op, type, identity)
        value = self._known.get(key)
        if value is None:
            value = self._known[key] = Value(self, op, type, (), detail, self._root)
        return value

    def constant(self, number: int | float, type: Type = I64) -> Value:
        """`number` in every lane. Integers wrap, and are kept signed; floats round to the type."""
        if type.kind == "float":
            return self._literal("constant", type, float(number), float(number).hex())
        number = wrapped(int(number), type)
        return self._literal("constant", type, number, number)

    def vector(self, numbers: Sequence[int | float], element: Type) -> Value:
        """A constant with one number for each lane."""
        if len(numbers) == 1:
            return self.constant(numbers[0], element.scalar)
        return self._literal("vector", element.times(len(numbers)), tuple(numbers), repr(tuple(numbers)))

    def table(self, data: bytes) -> Value:
        """A pointer to a few constant bytes, aligned to 64."""
        return self._literal("table", POINTER, data, data)

    def address_of(self, function: Function | str) -> Value:
        """A pointer to one of our functions, or to a C library function by name."""
        if isinstance(function, Function):
            self.function.callees[function] = None
        return self._literal("address", POINTER, function, function)

    def coerce(self, x: Operand, type: Type) -> Value:
        if not isinstance(x, Value):
            return self.constant(x, type)
        assert x.type[:2] == type[:2], f"expected {type}, not {x.type}"
        return self.splat(x, type.lanes)

    def _unify(self, operands: Sequence[Operand]) -> tuple[Value, ...]:
        type = None
        for x in operands:
            if isinstance(x, Value) and (type is None or x.type.lanes > type.lanes):
                type = x.type
        assert type is not None, "one operand must be a Value"
        return tuple(
            [x if isinstance(x, Value) and x.type == type else self.coerce(x, type) for x in operands]
        )

    # Arithmetic

    def op(self, name: str, *operands: Operand) -> Value:
        args = self._unify(operands)
        type = args[0].type
        own_ops = FLOAT_OPS if type.kind == "float" else INTEGER_OPS
        assert name in NUMBER_OPS or name in own_ops, f"there is no {name} on {type}"
        if type.kind == "int" and len(args) == 2 and args[1].op == "constant":
            if _RIGHT_IDENTITY.get(name) == args[1].detail:
                return args[0]
            if args[0].op == "constant" and name in _FOLD:
                return self.constant(_FOLD[name](args[0].detail, args[1].detail), type)
        if name in _FOLD and (numbers := _folded(_FOLD[name], *args)):
            return self.vector([wrapped(number, type) for number in numbers], type)
        if name == "ftrunc" and self._avoids_truncating(type):
            return self.op("copysign", self.op("floor", self.op("fabs", args[0])), args[0])
        if name == "lshr" and self._shifts_in_stray_bits(args[1]):
            return self.cast("trunc", self.op(name, *(self.cast("zext", x, I32) for x in args)), type.scalar)
        return self.pure(name, type, args)

    def _shifts_in_stray_bits(self, amounts: Value) -> bool:
        """For WebAssembly, LLVM shifts narrow lanes one by one, and may leave their high bits uncleared."""
        is_by_lane = amounts.type.lanes > 1 and amounts.op not in ("constant", "splat")
        return is_by_lane and amounts.type.bits < 32 and self.machine.triple.startswith("wasm")

    def _avoids_truncating(self, type: Type) -> bool:
        """qemu before 8.1 aborts on RVV's conversions that round toward zero."""
        return type.lanes > 1 and self.machine.triple.startswith("riscv")

    def compare(self, relation: str, x: Operand, y: Operand) -> Value:
        """eq, ne, lt, le, gt or ge. With `u` before the last four: unsigned, or true on NaN."""
        args = self._unify((x, y))
        if relation in _FOLD_COMPARISON and (truths := _folded(_FOLD_COMPARISON[relation], *args)):
            return self.vector(truths, BOOL)
        return self.pure("compare", BOOL.times(args[0].type.lanes), args, relation)

    def select(self, condition: Value, x: Operand, y: Operand) -> Value:
        if_true, if_false = self._unify((x, y))
        if condition.op == "constant":
            return if_true if condition.detail else if_false
        if (lanes := condition.type.lanes) > 1:
            if_true, if_false = self.splat(if_true, lanes), self.splat(if_false, lanes)
        return self.pure("select", if_true.type, (condition, if_true, if_false))

    def cast(self, how: str, x: Value, element: Type) -> Value:
        """Lane by lane: zext, sext, trunc, fpext, fptrunc, sitofp, uitofp, fptosi, fptoui or bitcast.

        fptosi and fptoui give an arbitrary number out of range. Also ptrtoint and inttoptr.
        """
        type = element.times(x.type.lanes)
        if type == x.type:
            return x
        if x.op == "constant" and how in ("sext", "trunc") and x.type.bits > 1:
            return self.constant(x.detail, type)
        if how in ("fptosi", "fptoui") and self._avoids_truncating(type):
            x = self.cast("fpext", x, Type("float", max(x.type.bits, type.bits)))
            whole = self.op("roundeven", self.op("ftrunc", x))  # LLVM folds it into the conversion.
            return self.cast("trunc", self.pure("cast", x.type.as_int, (whole,), how), type)
        return self.pure("cast", type, (x,), how)

    def resize(self, x: Value, element: Type, signed: bool) -> Value:
        """An integer at another width."""
        return self.cast("trunc" if element.bits < x.type.bits else "sext" if signed else "zext", x, element)

    def reinterpret(self, x: Value, type: Type) -> Value:
        """The same bits, in a type that may have another number of lanes."""
        if x.op == "cast" and x.detail == "bitcast":
            x = x.args[0]
        return x if type == x.type else self.pure("cast", type, (x,), "bitcast")

    def intrinsic(self, name: str, type: Type, *args: Value) -> Value:
        """A pure LLVM intrinsic by its full name. Ask `machine.has` first, and keep a portable path."""
        return self.pure("intrinsic", type, args, name)

    # Vectors

    def splat(self, x: Value, lanes: int) -> Value:
        if x.type.lanes == lanes:
            return x
        assert x.type.lanes == 1, f"cannot splat {x.type} to {lanes} lanes"
        if x.op == "constant":
            return self.constant(x.detail, x.type.times(lanes))
        return self.pure("splat", x.type.times(lanes), (x,))

    def shuffle(self, x: Value, y: Value, lanes: Sequence[int]) -> Value:
        """Picks lanes from x followed by y; -1 means any value."""
        if len(lanes) == 1:
            return self.extract(x if lanes[0] < x.type.lanes else y, lanes[0] % x.type.lanes)
        if x.type.lanes == 1:
            result = self.splat(x, len(lanes))
            for position, lane in enumerate(lanes):
                result = self.insert(result, y, position) if lane == 1 else result
            return result
        if x.type.scalar == BOOL and (first := literal_lanes(x)) and (second := literal_lanes(y)):
            return self.vector([(first + second)[lane] for lane in lanes], BOOL)
        return self.pure("shuffle", x.type.times(len(lanes)), (x, y), tuple(lanes))

    def opaque(self, x: Value) -> Value:
        """Hides a vector from LLVM. It would shuffle a zero in with `vexpand`, which Zen 4 runs slowly."""
        if x.type.nbytes < 32 or x.type.bits < 32 or not self.machine.has("avx512f"):
            return x
        floats = self.reinterpret(x, F32.times(x.type.nbytes // 4))
        fenced = self.intrinsic(f"llvm.arithmetic.fence.v{floats.type.lanes}f32", floats.type, floats)
        return self.reinterpret(fenced, x.type)

    def extract(self, x: Value, lane: Value | int) -> Value:
        return x if x.type.lanes == 1 else self.pure("extract", x.type.scalar, (x, self._index(lane)))

    def insert(self, x: Value, element: Value, lane: Value | int) -> Value:
        return element if x.type.lanes == 1 else self.pure("insert", x.type, (x, element, self._index(lane)))

    def mask_bits(self, mask: Value) -> Value:
        """An integer with one bit for each lane, lane 0 lowest."""
        return self.reinterpret(mask, Type("int", mask.type.lanes))

    def any(self, mask: Value) -> Value:
        return mask if mask.type.lanes == 1 else self.mask_bits(mask).ne(0)

    def first_lanes(self, count: Value | int, lanes: int) -> Value:
        """A mask of the first `count` lanes."""
        if isinstance(count, int):
            return self.vector([int(lane < count) for lane in range(lanes)], BOOL)
        return self.vector(range(lanes), I32) < self.resize(self.op("smin", count, lanes), I32, True)

    # Memory. An index counts elements of the scalar type; nothing need be aligned.

    def _index(self, index: Value | int) -> Value:
        return self.resize(index, I64, True) if isinstance(index, Value) else self.constant(index)

    def offset(self, pointer: Value, index: Value | int, element: Type = I8) -> Value:
        if (index if isinstance(index, int) else index.constant) == 0:
            return pointer
        return self.pure("offset", POINTER, (pointer, self._index(index)), element.scalar)

    def clamp_index(self, x: Value, low: int, high: int, is_signed: bool) -> Value:
        """An unsigned index is bounded only from above."""
        return self.op("smin", self.op("smax", x, low), high) if is_signed else self.op("umin", x, high)

    def _read(self, op: str, type: Type, args: tuple[Value, ...], since: Value | None) -> Value:
        return self.effect(op, type, *args) if since is None else self.pure(op, type, (*args, since))

    def load(
        self,
        type: Type,
        pointer: Value,
        index: Value | int = 0,
        mask: Value | None = None,
        since: Value | None = None,
    ) -> Value:
        """Lanes outside the mask touch no memory and read as zero."""
        address = self.offset(pointer, index, type)
        known = [] if mask is None else mask_lanes(mask)
        if mask is None or all(known):
            return self._read("load", type, (address,), since)
        if set(known) == {0}:
            return self.constant(0, type)
        count = leading_lanes(known)
        moves = count.bit_count()  # plain ones, each of a power of two, that cover the lanes
        # LLVM would join two of them with `vexpand`: see `opaque`.
        would_expand = moves == 2 and type.nbytes >= 32 and self.machine.has("avx512f")
        if halves := self._halves(mask, known, type, would_expand):
            half = type.times(type.lanes // 2)
            low, high = (self.load(half, address, start, part, since) for start, part in halves)
            return self.shuffle(low, high, range(type.lanes))
        if moves in (1, 2):  # Plain moves beat masked ones.
            part = self._read("load", type.times(count), (address,), since)
            return self.shuffle(part, self.constant(0, part.type), [min(n, count) for n in range(type.lanes)])
        return self._read("masked_load", type, (address, self.splat(mask, type.lanes)), since)

    def _halves(self, mask: Value, known: Lanes, type: Type, always: bool = False) -> list[tuple[int, Value]]:
        """A partly known mask in two, if it is wider than a register.

        LLVM must never find that a register's lanes are all off: it may then load them all, or abort.
        """
        half, register = type.lanes // 2, self.machine.lanes(type.scalar.nbytes, not type.is_float)
        can_split = 0 in known and half >= 2 and type.lanes % 2 == 0
        if not (can_split and (always or type.lanes > register)):
            return []
        return [(start, self.shuffle(mask, mask, range(start, start + half))) for start in (0, half)]

    def store(self, x: Value, pointer: Value, index: Value | int = 0, mask: Value | None = None) -> None:
        address = self.offset(pointer, index, x.type)
        known = [] if mask is None else mask_lanes(mask)
        count = leading_lanes(known)
        # Before AVX-512 a masked store is slow. With it, it beats only three plain moves or more.
        plain_moves_win = count and (count.bit_count() <= 2 or not self.machine.has("avx512f"))
        if mask is None or all(known):
            self.effect("store", VOID, address, x)
        elif count == 2 and x.type.scalar == I8 and self.machine.triple.startswith("hexagon"):
            for lane in range(count):  # LLVM 22 may abort there on a vector of two bytes.
                self.store(self.extract(x, lane), address, lane)
        elif set(known) == {0}:
            return
        elif mask.type.lanes == 1:
            with self.if_(mask):
                self.effect("store", VOID, address, x)
        elif halves := self._halves(mask, known, x.type):
            for start, part in halves:
                self.store(self.shuffle(x, x, range(start, start + part.type.lanes)), address, start, part)
        elif plain_moves_win:
            self.effect("store", VOID, address, self.shuffle(x, x, range(count)))
        else:
            self.effect("masked_store", VOID, address, x, mask)

    def gather(
        self,
        element: Type,
        pointer: Value,
        indices: Value,
        mask: Value | None = None,
        since: Value | None = None,
    ) -> Value:
        lanes = indices.type.lanes
        if lanes == 1:
            return self.load(element.scalar, pointer, indices, mask, since)
        enabled = self.coerce(1 if mask is None else mask, BOOL.times(lanes))
        return self._read("gather", element.times(lanes), (pointer, indices, enabled), since)

    def scatter(self, x: Value, pointer: Value, indices: Value, mask: Value | None = None) -> None:
        enabled = self.coerce(1 if mask is None else mask, BOOL.times(x.type.lanes))
        self.effect("scatter", VOID, pointer, indices, enabled, x)

    def copy(self, target: Value, source: Value, nbytes: Value | int) -> None:
        """The two ranges are the same or do not overlap."""
        self.effect("copy", VOID, target, source, self._index(nbytes))

    def prefetch(self, pointer: Value, cache_level: int = 1) -> None:
        """Never faults."""
        self.effect("prefetch", VOID, pointer, detail=cache_level)

    def atomic(self, how: str, pointer: Value, x: Value) -> Value:
        """Sequentially consistent add, sub, or, and or xchg. Returns the old value."""
        return self.effect("atomic", x.type, pointer, x, detail=how)

    def atomic_load(self, type: Type, pointer: Value) -> Value:
        return self.effect("atomic_load", type, pointer)

    def local(self, type: Type, count: int = 1) -> Value:
        """A pointer to a little stack memory."""
        slot = Value(self, "local", POINTER, (), (type, count), self._root)
        self.function.locals.append(slot)
        return slot

    def variable(self, initial: Operand, type: Type | None = None) -> Variable:
        variable = Variable(self, type or (initial.type if isinstance(initial, Value) else I64))
        variable.set(initial)
        return variable

    # Control

    @contextmanager
    def _nested(self, conditional: bool) -> Iterator[Block]:
        outer = self.block
        self.block = inner = Block(outer, conditional)
        self._blocks.append(inner)
        yield inner
        inner.is_open = False
        self.block = outer

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """Yields an i64 index. The step is positive. Pure work is hoisted even if the loop never runs."""
        if (
            isinstance(start, int)
            and isinstance(stop, int)
            and isinstance(step, int)
            and 0 < stop - start <= step
        ):
            yield self.constant(start)
            return
        bounds = [self._index(bound) for bound in (start, stop, step)]
        with self._nested(conditional=False) as body:
            index = Value(self, "index", I64, (), None, body)
            yield index
        self.block.statements.append(Loop(body, index, *bounds))

    @contextmanager
    def forever(self) -> Iterator[None]:
        with self._nested(conditional=False) as body:
            yield
        self.block.statements.append(Loop(body))

    def leave_if(self, condition: Value) -> None:
        """Ends the innermost loop."""
        self.effect("leave", VOID, condition)

    @contextmanager
    def if_(self, condition: Value, unlikely: bool = False) -> Iterator[None]:
        with self._nested(conditional=True) as then:
            yield
        self.block.statements.append(If(condition, then, None, unlikely))

    @contextmanager
    def else_(self) -> Iterator[None]:
        """Follows an `if_` at once."""
        branch = self.block.statements[-1]
        assert isinstance(branch, If) and branch.otherwise is None
        with self._nested(conditional=True) as branch.otherwise:
            yield

    def call(self, function: Function, *args: Operand) -> Value:
        self.function.callees[function] = None
        values = [
            self.coerce(x, parameter.type) for x, parameter in zip(args, function.parameters, strict=True)
        ]
        return self.effect("call", function.result, *values, detail=function)

    def call_pointer(self, pointer: Value, result: Type, *args: Value) -> Value:
        return self.effect("call_pointer", result, pointer, *args)

    def call_c(self, name: str, result: Type, *args: Value) -> Value:
        """A function that the linker finds by name."""
        return self.call_pointer(self.address_of(name), result, *args)

    def call_intrinsic(self, name: str, result: Type, *args: Value) -> Value:
        """An LLVM intrinsic that has an effect, so it is kept even if its result is not used."""
        return self.effect("call_intrinsic", result, *args, detail=name)

    def return_(self, *value: Operand) -> None:
        self.effect("return", VOID, *(self.coerce(x, self.function.result) for x in value))

    def return_if(self, condition: Value, *value: Operand, unlikely: bool = False) -> None:
        with self.if_(condition, unlikely):
            self.return_(*value)
