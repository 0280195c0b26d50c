"""The grammar of operations: the generic form, one loose form that covers most pretty ones, and the rest."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Hashable
from typing import Any, cast

from hlow.errors import HlowError
from hlow.hlo import dtypes
from hlow.hlo.limits import MAX_TUPLE_LEAVES
from hlow.hlo.shapes import ArrayShape, Shape
from hlow.readers.stablehlo.attributes import INTEGERS, AttributeParser, Attributes, integers_in
from hlow.readers.stablehlo.literals import Dense
from hlow.readers.stablehlo.quantised.types import QUANTISED_TYPE
from hlow.readers.stablehlo.scanner import ALIAS, PLAIN_TENSOR, STRING, WORD
from hlow.readers.stablehlo.tree import Argument, Form, Operation, Region

_VALUE = re.compile(r"(%[\w$.-]+(?:#[1-9][0-9]*)?)(?:#0)?")  # %x#0 is %x
_NAME = r"%[\w$.-]++(?:#(?:0|[1-9][0-9]*+))?+"
_VALUES = re.compile(rf"{_NAME}(?:, {_NAME})*+")
_RESULT = re.compile(r"(%[\w$.-]+)(?::([0-9]{1,5}))?")
_OP_NAME = re.compile(r'"([\w$.-]+)"|([A-Za-z_][\w$.]*)')
_KEY = re.compile(r"(\w+)\s*(?:=|:(?=\s*%))")
_LABEL = re.compile(r"\^[\w$.-]+")
_VISIBILITY = re.compile(r"(public|private|nested)\b")
_RANGE = re.compile(r"(-?[0-9]{1,19})\s*:\s*(-?[0-9]{1,19})(?:\s*:\s*(-?[0-9]{1,19}))?")
_LAYOUTS = re.compile(r"\[[^][]*\]\s*x\s*\[[^][]*\]\s*->\s*\[[^][]*\]")
_TO = re.compile(r"to\b(?!\.)")
_INTEGER = re.compile(r"-?[0-9]{1,19}(?=\s*:)")
_CROSS = re.compile(r"x\s*(?=\[)")
_ALIAS_LOCATION = re.compile(r"loc\((#[\w$.-]+)\)")
_LOCATION_DEFINITION = re.compile(rf'(#[\w$.-]+) = loc\(((?:[^"\n/]++|{STRING})*+)(?<=\))(?=\n)')
_ALIAS_DEFINITION = re.compile(rf"{ALIAS.pattern}\s*+=")
_MORE_PROGRAM = re.compile(r'(?P<module>\bmodule(?:"\(|\s*+(?:[@{]|attributes\b)))|\bfunc\.func\b|\btensor<')
_RESOURCE = re.compile(r'(?<![\w$.-])([\w$.-]++|"[^"\n]*+")\s*+:\s*+("0x[^"]*+")')
_BLOCK_ARGUMENTS = re.compile(r"\(\s*%[\w$.-]+\s*:|\(\s*\)\s*\{")
# A short line with its result, the text before its operands, those, and the text after them. Something else
# surely starts on the next line. A reduction writes its initial value among its operands.
_WHOLE_LINE = re.compile(
    rf"(%[\w$.-]++)?+([^%\n]{{1,4000}}+)({_VALUES.pattern})?+(?: init: ({_NAME}))?+([^%\n]{{0,4000}}+)"
    r'\n\s*+(?=[%"}]|return|\w+\.)'
)
# What printers write, in tokens as long as can be. Any other spelling is read a word at a time.
_TENSOR = PLAIN_TENSOR.pattern
_ONE_RESULT = re.compile(r"(%[\w$.-]++) =")
_BRACKETED_VALUES = re.compile(rf"\(({_VALUES.pattern})\)")
_BINDING = re.compile(rf"{_VALUE.pattern} = {_VALUE.pattern}")
_LIST_ENTRY = re.compile(rf"(?:, )?(\w++) = \[({INTEGERS})\](?=,| :)")
_PLAIN_ARGUMENT = re.compile(rf"(%[\w$.-]++): ({_TENSOR})(?: {_ALIAS_LOCATION.pattern})?(?=[,)])")
_PLAIN_RESULT = re.compile(rf"({_TENSOR})(?: \{{[A-Za-z_][\w$.]*+ = {STRING}\}})?+(?=[,)])")
_PLAIN_LITERAL = re.compile(rf"dense<([\w.+-]++)> : ({_TENSOR})")
_TENSORS = rf"{_TENSOR}(?:, {_TENSOR})*+"
_PLAIN_SIGNATURE = re.compile(
    rf": (?:(\((?:{_TENSORS})?\)) -> )?({_TENSORS}|\((?:{_TENSORS})?\))(?!\s*+(?:[,/-]|to\b))"
)
_ANY_OP = re.compile(
    r'^[ \t]*+(?:%[^=\n]*+=[ \t]*+"?([\w$.-]++)|"?([a-z]\w*+\.[\w$.]++)(?![ \t]*=|"[ \t]*=))', re.MULTILINE
)

RNG_STATE = "xla.rng_get_and_update_state"

_NO_ATTRIBUTES = Attributes()
_STRUCTURE = {"module", "func", "return", "sdy.mesh"}
_SYNONYMS = {
    "builtin.module": "module",
    **dict.fromkeys(("sdy.return", "shape.assuming_yield"), "return"),
    **dict.fromkeys(("arith.index_cast", "arith.extsi", "arith.trunci", "tensor.cast"), "convert"),
    "shape.to_extent_tensor": "convert",
    "arith.addi": "add",
    "arith.subi": "subtract",
    "arith.muli": "multiply",
    "arith.divsi": "divide",
    "arith.remsi": "remainder",
    "arith.maxsi": "maximum",
    "arith.minsi": "minimum",
    **dict.fromkeys(("arith.constant", "chlo.constant", "sdy.constant"), "constant"),
}


def _canonical(spelling: str) -> str:
    dialect, _, name = spelling.partition(".")
    return name if dialect in ("stablehlo", "mhlo", "func") and name else _SYNONYMS.get(spelling, spelling)


def _names(result: str, count: int) -> list[str]:
    """Of the values that `%x:count` defines, if there is one."""
    return [result] + [f"{result}#{index}" for index in range(1, count)] if result else []


def _names_in(listed: str) -> list[str]:
    return listed.replace("#0", "").split(", ")


class Parser(AttributeParser):
    def __init__(self, text: str, origin: str, supported: Container[str]) -> None:
        super().__init__(text, origin)
        self.locations: dict[str, str] = {}
        self._supported = supported
        self._forms: dict[Hashable, Form] = {}  # by the text around a line's values
        self._op_names: dict[str, str] = {}  # of the ops so far, by their spelling

    def file(self) -> list[Operation]:
        operations: list[Operation] = []
        while self.peek():
            if location := self.match(_LOCATION_DEFINITION):
                # The next module in a log may define the same names before it starts.
                self.locations.setdefault(location[1], location[2][:-1])
            elif _ALIAS_DEFINITION.match(self.text, self.position):
                self._alias_definition()
            elif self.at("{-#"):
                self._resources()
            elif operations and self._is_over():
                break
            else:
                operations.append(self._operation())
        return operations

    def _is_over(self) -> bool:
        """Whether all that follows is a log or another module."""
        more = _MORE_PROGRAM.search(self.text, self.position)
        return not self.at("}") and (more is None or more["module"] is not None)

    def _alias_definition(self) -> None:
        name = self.take(ALIAS, "the name of an alias")[0]
        self.expect("=")
        if element := self.match(QUANTISED_TYPE):
            self.alias_texts[name] = element[0]
        elif name.startswith("!"):
            self.types[name] = self.type()
        elif self.at("loc("):
            self.locations.setdefault(name, self._location())
        else:
            start = self.position
            self.aliases[name] = self.attribute()
            self.alias_texts[name] = self.text[start : self.end]

    def _resources(self) -> None:
        end = self.text.find("#-}", self.position)
        if end < 0:
            raise self.error("this section is never closed")
        for found in _RESOURCE.finditer(self.text, self.position, end):
            self.resources[found[1].strip('"')] = found[2]
        self.advance(end + len("#-}"))

    def _location(self) -> str:
        if not self.text.startswith("loc(", self.position):
            return ""
        if alias := self.match(_ALIAS_LOCATION):
            return alias[1]
        self.expect("loc")
        return self.bracketed()

    def _region(self, arguments: list[Argument] | None = None) -> Region:
        self.expect("{")
        if self.match(_LABEL):
            arguments = self._arguments() if self.at("(") else arguments
            self.expect(":")
        operations: list[Operation] = []
        self.descend()
        while not self.accept("}"):
            self._read_lines(operations)
        self.depth -= 1
        return Region(arguments or [], operations)

    def _read_lines(self, operations: list[Operation]) -> None:
        """Parse each distinct line once: most differ from an earlier one only in values and location.

        Stops after the first operation that is no such line.
        """
        text, start = self.text, self.position
        while whole := _WHOLE_LINE.match(text, start):
            result, head, listed, initial, tail = whole.groups("")
            operands = _names_in(listed) if listed else []
            if initial:
                operands.append(initial.removesuffix("#0"))
            rest, location = tail if operands else head, ""
            if rest[-1:] == ")" and (alias := _ALIAS_LOCATION.fullmatch(rest, rest.rfind("loc("))):
                rest, location = rest[: alias.start()], alias[1]
            key = (head if operands else ""), rest, len(operands), not result, not initial
            form = self._forms.get(key)
            if not form:
                break
            form.is_repeated = True
            count = len(form.result_types)
            results = [result] if count == 1 and result else _names(result, count)
            operations.append(Operation(form, results, operands, location, start))
            start = whole.end()
            if text[start] == "}":
                self.position = start
                return
        self.position = start
        operation = self._operation()
        operations.append(operation)
        if (
            whole
            and self.end == whole.end(5)
            and not operation.form.regions
            and operation.results == _names(result, len(operation.form.result_types))
            and operation.operands == operands
            and operation.location == location
        ):
            self._forms[key] = operation.form

    def _operation(self) -> Operation:
        start = self.position
        results = self._results() if self.text.startswith("%", start) else []
        name_position = self.position
        generic, pretty = self.take(_OP_NAME, "an operation").groups()
        spelling = generic or pretty
        if spelling not in self._op_names:
            if not self._is_known(spelling):
                raise self._unsupported(spelling, name_position)
            self._op_names[spelling] = _canonical(spelling)
        form = Form(spelling, self._op_names[spelling])
        if generic:
            operands = self._generic(form)
        else:
            operands = _PRETTY.get(form.name, Parser._loose)(self, form)
            if form.operand_types is None and results:  # a short form lists its results' types last
                form.result_types = form.result_types[-len(results) :]
        if results and len(results) != len(form.result_types):
            raise self.error(f"{len(results)} results are named, but {len(form.result_types)} typed", start)
        return Operation(form, results, operands, self._location(), start)

    def _is_known(self, spelling: str) -> bool:
        name = _canonical(spelling)
        return name in self._supported or name in _STRUCTURE

    def _unsupported(self, spelling: str, position: int) -> HlowError:
        """An unknown op's grammar is unknown too, so the others are found by how their lines start."""
        places = {spelling: position}
        for found in _ANY_OP.finditer(self.text, position):
            if not self._is_known(found[1] or found[2]):
                places.setdefault(found[1] or found[2], found.start())
        if len(places) == 1:
            return self.error(f"unsupported op {spelling}", position)
        listed, line, counted = [], 1, 0
        for name, at in places.items():
            line, counted = line + self.text.count("\n", counted, at), at
            listed.append(f"{name} (line {line})")
        return self.error(f"unsupported ops: {', '.join(listed)}", position)

    def _results(self) -> list[str]:
        if one := self.match(_ONE_RESULT):
            return [one[1]]
        names: list[str] = []
        while not names or self.accept(","):
            name, count = self.take(_RESULT, "a result").groups()
            names += _names(name, int(count or 1))
            if len(names) > MAX_TUPLE_LEAVES:
                raise self.error(f"an operation may have at most {MAX_TUPLE_LEAVES} results")
        self.expect("=")
        return names

    def _value(self) -> str:
        return self.take(_VALUE, "a value")[1]

    def _argument(self) -> Argument:
        if plain := self.match(_PLAIN_ARGUMENT):
            return Argument(plain[1], self.tensor(plain[2], plain.start(2)), _NO_ATTRIBUTES, plain[3] or "")
        name = self._value()
        self.expect(":")
        return Argument(name, self.type(), self._optional_dictionary(), self._location())

    def _arguments(self) -> list[Argument]:
        return self.sequence("(", self._argument, ")")

    def _optional_dictionary(self) -> Attributes:
        return self.dictionary() if self.at("{") else _NO_ATTRIBUTES

    def _keyword_dictionary(self, form: Form) -> None:
        if self.accept("attributes"):
            form.attrs.update(self.dictionary())

    def _signature(self, form: Form) -> None:
        if plain := self.match(_PLAIN_SIGNATURE):
            if plain[1]:
                form.operand_types = self.plain_tensors(*plain.span(1))
            form.result_types = self.plain_tensors(*plain.span(2))
            return
        self.expect(":")
        types = self.types_or_type()
        while self.accept(","):
            types.append(self.type())
        if self.accept("->") or self.match(_TO):
            form.operand_types, types = types, self.types_or_type()
            while self.accept(","):
                types.append(self.type())
        form.result_types = types

    def _generic(self, form: Form) -> list[str]:
        listed = self.match(_BRACKETED_VALUES)
        operands = _names_in(listed[1]) if listed else self.sequence("(", self._value, ")")
        if self.accept("<"):
            form.attrs.update(self.dictionary())
            self.expect(">")
        if self.at("("):
            form.regions = self.sequence("(", self._region, ")")
        form.attrs.update(self._optional_dictionary())
        self._signature(form)
        return operands

    def _loose(self, form: Form) -> list[str]:
        """Values, `key = value` pairs and bare attributes in any order, then types.

        Bare attributes get the keys "0", "1" and so on.
        """
        operands: list[str] = []
        bare = 0
        while (head := self.peek()) != ":":
            if head == "%":
                operands += _names_in(self.take(_VALUES, "a value")[0])
            elif entry := self.match(_LIST_ENTRY):
                form.attrs[entry[1]] = integers_in(entry[2])
            elif head == "(" and _BLOCK_ARGUMENTS.match(self.text, self.position) and "sdy." in form.name:
                form.regions.append(self._region(self._arguments()))
            elif head in ("(", ")", ","):
                self.advance(self.position + 1)
                if head == ")" and form.name == "optimization_barrier" and not self.at(":"):
                    return operands
            elif head == "{" and form.name.endswith("scan") and not self.at("{}"):
                form.regions.append(self._region())
            elif head == "{":
                form.attrs.update(self.dictionary())
            elif head == "[" and form.name == "slice":
                form.attrs.update(self._ranges())
            elif key := self.match(_KEY):
                if not self.at("%"):
                    form.attrs[key[1]] = self._keyword_value()
            elif self.at("attributes"):
                self._keyword_dictionary(form)
            else:
                word = self.match(WORD)
                form.attrs[str(bare)] = word[0] if word else self.attribute()
                bare += 1
        self._signature(form)
        return operands

    def _keyword_value(self) -> Any:
        if layouts := self.match(_LAYOUTS):
            return layouts[0]
        value = self.attribute()
        return Attributes(lhs=value, rhs=self.attribute()) if self.match(_CROSS) else value

    def _ranges(self) -> dict[str, list[int]]:
        ranges = self.sequence("[", lambda: self.take(_RANGE, "a range such as 0:4").groups("1"), "]")
        keys = ("start_indices", "limit_indices", "strides")
        return {key: [int(bounds[column]) for bounds in ranges] for column, key in enumerate(keys)}

    def _module(self, form: Form) -> list[str]:
        if self.at("@"):
            form.attrs["sym_name"] = str(self.symbol())
        self._keyword_dictionary(form)
        form.regions = [self._region()]
        return []

    def _function(self, form: Form) -> list[str]:
        if visibility := self.match(_VISIBILITY):
            form.attrs["sym_visibility"] = visibility[0]
        form.attrs["sym_name"] = str(self.symbol())
        arguments = self._arguments()
        results = []
        if self.accept("->"):
            results = self.sequence("(", self._result_type, ")") if self.at("(") else [self.type()]
        self._keyword_dictionary(form)
        form.attrs["function_type"] = ([argument.shape for argument in arguments], results)
        form.attrs["arg_attrs"] = [argument.attrs for argument in arguments]
        form.regions = [self._region(arguments)]
        return []

    def _result_type(self) -> Shape:
        if plain := self.match(_PLAIN_RESULT):
            return self.tensor(plain[1], plain.start())
        shape = self.type()
        self._optional_dictionary()
        return shape

    def _return(self, form: Form) -> list[str]:
        self._optional_dictionary()
        if not self.at("%"):
            return []
        operands = self._loose(form)
        form.operand_types, form.result_types = form.operand_types or form.result_types, []
        return operands

    def _rng_state(self, form: Form) -> list[str]:
        form.attrs.update(self.dictionary())
        form.result_types = [ArrayShape(dtypes.U64, (2,))]  # The text leaves it out.
        return []

    def _constant(self, form: Form) -> list[str]:
        if plain := self.match(_PLAIN_LITERAL):
            form.result_types = [self.tensor(plain[2], plain.start(2))]
            form.attrs["value"] = Dense(cast(ArrayShape, form.result_types[0]), plain[1])
            return []
        if self.at("("):
            return self._generic(form)
        self._optional_dictionary()
        if number := self.match(_INTEGER):
            self._signature(form)
            if not isinstance(shape := form.result_types[0], ArrayShape):
                raise self.error("a number cannot be a tuple")
            form.attrs["value"] = Dense(shape, number[0])
            return []
        form.attrs["value"] = self.attribute() if self.at("#") else self.dense()
        form.result_types = [getattr(form.attrs["value"], "shape", None) or self.type()]
        return []

    def _reduce(self, form: Form) -> list[str]:
        """reduce(%x init: %a), (%y init: %b) [applies OP] across dimensions = [..] : TYPE [reducer ...]"""
        pairs = self._loose(form)
        if form.attrs.get("0") == "applies":
            applied = form.attrs.get("1")
            form.attrs["applies"] = _canonical(applied) if isinstance(applied, str) else applied
        else:
            self.expect("reducer")
            arguments = []
            while self.at("("):
                arguments += self._arguments()
            form.regions = [self._region(arguments[::2] + arguments[1::2])]
        return pairs[::2] + pairs[1::2]

    def _while(self, form: Form) -> list[str]:
        def binding() -> tuple[str, str]:
            if plain := self.match(_BINDING):
                return plain[1], plain[2]
            name = self._value()
            self.expect("=")
            return name, self._value()

        bindings = self.sequence("(", binding, ")")
        if bindings:
            self._signature(form)
        form.operand_types = form.result_types
        self._keyword_dictionary(form)
        state = [
            Argument(name, shape, _NO_ATTRIBUTES, "") for (name, _), shape in zip(bindings, form.result_types)
        ]
        for keyword in ("cond", "do"):
            self.expect(keyword)
            form.regions.append(self._region(state))
        return [value for _, value in bindings]

    def _scalar_result(self, form: Form) -> list[str]:
        """The text gives only the type of the first operand, or of all."""
        operands = [self._value()]
        operands += self.sequence("[", self._value, "]") if self.at("[") else []
        operands += self._loose(form)
        dtype = dtypes.S64 if form.name == "tensor.dim" else dtypes.PRED
        if form.name == "tensor.extract" and isinstance(source := form.result_types[0], ArrayShape):
            dtype = source.dtype
        form.result_types = [ArrayShape(dtype)]
        return operands

    def _witnesses(self, form: Form) -> list[str]:
        operands = [self._value()]
        while self.accept(","):
            operands.append(self._value())
        form.result_types = [ArrayShape(dtypes.PRED)]
        return operands

    def _assuming(self, form: Form) -> list[str]:
        witness = self._value()
        form.result_types = self.types_or_type() if self.accept("->") else []
        form.regions = [self._region()]
        return [witness]

    def _mesh(self, form: Form) -> list[str]:
        form.attrs["sym_name"] = str(self.symbol())
        self.expect("=")
        form.attrs["mesh"] = self.bracketed()
        self._optional_dictionary()
        return []


# The ops whose pretty forms the loose one does not cover.
_PRETTY: dict[str, Callable[[Parser, Form], list[str]]] = {
    "module": Parser._module,
    "func": Parser._function,
    "return": Parser._return,
    "constant": Parser._constant,
    RNG_STATE: Parser._rng_state,
    "reduce": Parser._reduce,
    "while": Parser._while,
    "sdy.mesh": Parser._mesh,
    "shape.assuming": Parser._assuming,
    "shape.assuming_all": Parser._witnesses,
    **dict.fromkeys(("tensor.dim", "tensor.extract", "shape.cstr_broadcastable"), Parser._scalar_result),
}
