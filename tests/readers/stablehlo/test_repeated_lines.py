"""A line that differs from an earlier one only in its values is neither parsed nor checked again."""

import numpy as np
import pytest

from hlow.errors import HlowError
from hlow.hlo import ops
from hlow.readers import parse
from hlow.reference import evaluate

T = "tensor<3xf32>"
A, B = np.float32([1, -2, 0]), np.float32([5, -7, 3])
SWAP = f"""
func.func private @swap(%a: {T}, %b: {T}) -> ({T}, {T}) {{
  return %b, %a : {T}, {T}
}}
"""


def program(*lines):
    body = "\n".join(lines)
    return parse(f"{SWAP}func.func @main(%a: {T}, %b: {T}) -> {T} {{\n{body}\nreturn %r : {T}\n}}")


@pytest.mark.parametrize("first", ["%a, %a", "%b, %a"])
def test_a_formula_is_repeated_on_other_operands(first):
    module = program(
        f"%0 = chlo.next_after {first} : {T}, {T} -> {T}",
        f"%1 = chlo.next_after %a, %b : {T}, {T} -> {T}",
        f"%r = chlo.next_after %1, %b : {T}, {T} -> {T}",
    )
    np.testing.assert_array_equal(evaluate(module.entry, [A, B]), np.nextafter(np.nextafter(A, B), B))


def test_a_call_of_several_results_is_repeated():
    signature = f"({T}, {T}) -> ({T}, {T})"
    module = program(
        f"%0:2 = call @swap(%a, %b) : {signature}",
        f"%1:2 = call @swap(%0#0, %0#1) : {signature}",
        f"%2:2 = call @swap(%1#0, %1#1) : {signature}",
        f"%r = stablehlo.subtract %2#0, %2#1 : {T}",
    )
    np.testing.assert_array_equal(evaluate(module.entry, [A, B]), B - A)


def test_repeated_constants_share_their_nodes():
    lines = [f"%x0 = stablehlo.negate %a : {T}"]
    for n in range(9):
        lines.append(f"%c{n} = stablehlo.constant dense<2.0> : {T}")
        lines.append(f"%x{n + 1} = stablehlo.add %x{n}, %c{n} : {T}")
    module = program(*lines, f"%r = stablehlo.negate %x9 : {T}")
    assert len(module.nodes_of([ops.BROADCAST])) <= 2
    np.testing.assert_array_equal(evaluate(module.entry, [A, B]), A - 18)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (f"%r = stablehlo.add %a, %z : {T}", "%z is used before it is defined"),
        (f"%0 = stablehlo.add %a, %b : {T}", "%0 is defined twice"),
        (f"%r = stablehlo.add %a, %one : {T}", "differ"),
        (f"%r = stablehlo.add %a : {T}", "it takes 2 operands"),
        (f"%r = stablehlo.add %a, %b, %b : {T}", "it takes 2 operands"),
    ],
)
def test_a_fault_in_a_repeated_line_is_found(line, complaint):
    one = "%one = stablehlo.constant dense<1.0> : tensor<f32>"
    with pytest.raises(HlowError, match=rf":9:1: .*{complaint}"):
        program(one, f"%0 = stablehlo.add %a, %b : {T}", f"%1 = stablehlo.add %0, %b : {T}", line)
