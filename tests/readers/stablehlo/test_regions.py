"""Regions that capture values, compute in wider types, or have effects."""

import numpy as np
import pytest
from support.oracle import assert_identical
from support.stablehlo_text import read, run

from hlow.hlo import ops

X, K = np.int32([5, 1, 9, 4]), np.int32(6)
PAIR = "^bb0(%p: <i32>, %q: <i32>):"


def program(result, body):
    return f"func.func @main(%x: <4xi32>, %k: <i32>) -> {result} {{\n{body}\nreturn %0 : {result}\n}}"


def test_nested_regions_capture_through_each_other_and_constants_are_cloned():
    text = program(
        "<i32>",
        """
        %one = s.constant dense<1> : <i32>
        %two = s.add %one, %one : <i32>
        %0 = s.while(%i = %one) : <i32>
        cond {
          %more = s.compare LT, %i, %k : (<i32>, <i32>) -> <i1>
          s.return %more : <i1>
        } do {
          %first = s.compare EQ, %i, %one : (<i32>, <i32>) -> <i1>
          %next = "s.if"(%first) ({
            s.return %two : <i32>
          }, {
            %sum = s.add %i, %k : <i32>
            s.return %sum : <i32>
          }) : (<i1>) -> <i32>
          s.return %next : <i32>
        }""",
    )
    assert run(text, X, K) == 8
    (loop,) = [node for node in read(text).entry.nodes if node.op is ops.WHILE]
    assert len(loop.shape.elements) == 2


def test_a_reducer_captures_a_parameter():
    body = """
        %zero = s.constant dense<0> : <i32>
        %0 = s.reduce(%x init: %zero) across dimensions = [0] : (<4xi32>, <i32>) -> <i32>
        reducer(%p: <i32>, %q: <i32>) {
          %sum = s.add %p, %q : <i32>
          %wrapped = s.remainder %sum, %k : <i32>
          s.return %wrapped : <i32>
        }"""
    assert run(program("<i32>", body), X, K) == X.sum() % K


def test_a_comparator_captures_an_array():
    body = f"""
        %order = s.iota dim = 0 : <4xi32>
        %0 = "s.sort"(%order) ({{ {PAIR}
          %a = s.dynamic_slice %x, %p, sizes = [1] : (<4xi32>, <i32>) -> <1xi32>
          %b = s.dynamic_slice %x, %q, sizes = [1] : (<4xi32>, <i32>) -> <1xi32>
          %less = s.compare LT, %a, %b : (<1xi32>, <1xi32>) -> <1xi1>
          %answer = s.reshape %less : (<1xi1>) -> <i1>
          s.return %answer : <i1>
        }}) : (<4xi32>) -> <4xi32>"""
    assert_identical(run(program("<4xi32>", body), X, K), np.int32(X.argsort()))


SCALED = f"""({{ {PAIR}
    %scaled = s.multiply %q, %k : <i32>
    %sum = s.add %p, %scaled : <i32>
    s.return %sum : <i32>
}})"""


def test_map_and_scatter_capture_a_parameter():
    body = f'%0 = "s.map"(%x, %x) {SCALED} {{dimensions = array<i64: 0>}} : (<4xi32>, <4xi32>) -> <4xi32>'
    assert_identical(run(program("<4xi32>", body), X, K), X + X * K)
    body = f"""
        %at = s.constant dense<[2]> : <1xi32>
        %0 = "s.scatter"(%x, %at, %k) {SCALED} {{scatter_dimension_numbers =
          #s.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0]>
        }} : (<4xi32>, <1xi32>, <i32>) -> <4xi32>"""
    assert_identical(run(program("<4xi32>", body), X, K), np.int32([5, 1, 45, 4]))


def test_a_reducer_may_be_wider_than_its_input():
    text = """func.func @main(%x: <3xi8>, %zero: <i8>) -> <i32> {
      %0 = "s.reduce"(%x, %zero) ({ ^bb0(%p: <i32>, %q: <i32>):
        %sum = s.add %p, %q : <i32>
        s.return %sum : <i32>
      }) {dimensions = dense<0> : <1xi64>} : (<3xi8>, <i8>) -> <i32>
      return %0 : <i32>
    }"""
    assert_identical(run(text, np.int8([100, 100, 100]), np.int8(0)), np.int32(300))


@pytest.mark.parametrize("reverse", [False, True])
def test_scan(reverse):
    body = f"""
        %0:2 = chlo.scan(%x) inits (%k) dimension=0 attributes {{is_reverse = {str(reverse).lower()}}} {{
          {PAIR}
          %sum = s.add %p, %q : <i32>
          %scaled = s.multiply %sum, %k : <i32>
          s.return %scaled, %sum : <i32>, <i32>
        }} : (<4xi32>, <i32>) -> (<4xi32>, <i32>)"""
    step = -1 if reverse else 1
    assert_identical(run(program("<4xi32>", body), X, K), np.int32(X[::step].cumsum() + K)[::step] * K)


def test_effects_stay_in_order_though_nothing_reads_them():
    text = """func.func @main(%p: <i1>) -> <i1> {
      s.custom_call @first() {has_side_effect = true} : () -> ()
      %unread = s.custom_call @pure(%p) : (<i1>) -> <i1>
      "s.if"(%p) ({
        s.custom_call @inner(%p) {has_side_effect = true, backend_config = "a\\22%b"} : (<i1>) -> ()
        s.return
      }, { s.return }) : (<i1>) -> ()
      %a = s.custom_call @again(%p) {has_side_effect = true} : (<i1>) -> <i1>
      %b = s.custom_call @again(%p) {has_side_effect = true} : (<i1>) -> <i1>
      return %p : <i1>
    }"""
    effects = read(text).entry.effects
    assert [node.attrs.get("target") for node in effects] == ["first", None, "again", "again"]
    assert effects[1].called[0].effects[0].attrs["backend_config"] == 'a"%b'
