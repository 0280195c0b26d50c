"""StableHLO written by hand, with sizes that only a run tells. NumPy gives the answers."""

import re

import numpy as np
import pytest
from support.stablehlo_text import read, spell_out

import hlow
from hlow import HlowError
from hlow.hlo import custom_calls, symbolic

random = np.random.default_rng(0)


def written(text):
    """`<[8]x2xf32>` stands for a tensor whose first size is at most 8."""

    def bounded(found):
        *dims, dtype = found[1].split("x")
        bounds = ", ".join(size.strip("[]") if "[" in size else "?" for size in dims)
        sizes = "x".join("?" if "[" in size else size for size in dims)
        return f"tensor<{sizes}x{dtype}, #stablehlo.bounds<{bounds}>>"

    return re.sub(r"<([\w?]*\[\d+\][\w?\[\]]*)>", bounded, text)


def compiled(text):
    return hlow.compile(spell_out(written(text)), "reference")


def shapes(text):
    return [str(parameter.shape) for parameter in read(written(text)).entry.parameters]


def floats(*dims):
    return random.standard_normal(dims, np.float32)


def same(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6, strict=True)


LAYER = """
func.func @main(%x: <?x?xf32>, %w: <?x3xf32>, %y: <?x?xf32>) -> <?x?xf32> {
  %0 = s.dot_general %x, %w, contracting_dims = [1] x [0] : (<?x?xf32>, <?x3xf32>) -> <?x?xf32>
  %1 = call @sum(%0, %y) : (<?x?xf32>, <?x?xf32>) -> <?x?xf32>
  return %1 : <?x?xf32>
}
func.func private @sum(%a: <?x?xf32>, %b: <?x?xf32>) -> <?x?xf32> {
  %0 = s.add %a, %b : <?x?xf32>
  return %0 : <?x?xf32>
}
"""


def test_sizes_that_ops_need_equal_become_one():
    assert shapes(LAYER) == ["f32[x_dim0,x_dim1]", "f32[x_dim1,3]", "f32[x_dim0,3]"]
    layer = hlow.compile(spell_out(LAYER))
    for rows, depth in (5, 2), (2, 7), (0, 2):
        x, w, y = floats(rows, depth), floats(depth, 3), floats(rows, 3)
        same(layer(x, w, y), x @ w + y)
    with pytest.raises(HlowError, match=r"x_dim0 = 4.*\[5, 3\]"):
        layer(floats(4, 2), floats(2, 3), floats(5, 3))


@pytest.mark.parametrize(
    "encoding", ["#stablehlo.bounds<6, ?>", "#mhlo.type_extensions<bounds = [6, ?]>", "#six"]
)
def test_a_bound_limits_the_argument(encoding):
    rows = f"tensor<?x2xf32, {encoding}>"
    negate = compiled(f"""#six = #stablehlo.bounds<6, ?>
    func.func @main(%x: {rows}) -> {rows} {{
      %0 = s.negate %x : {rows}
      return %0 : {rows}
    }}""")
    same(negate(x := floats(6, 2)), -x)
    with pytest.raises(HlowError, match="at most 6"):
        negate(floats(7, 2))


def test_shapes_are_computed_through_calls_loops_and_branches():
    program = compiled("""
    func.func @main(%x: <?x4xf32>, %p: <i1>) -> (<?xf32>, <?xi32>) {
      %shape = call @flat(%x) : (<?x4xf32>) -> <1xi32>
      %zero = s.constant dense<0> : <i32>
      %one = s.constant dense<1> : <i32>
      %two = s.constant dense<2> : <i32>
      %flat = s.dynamic_reshape %x, %shape : (<?x4xf32>, <1xi32>) -> <?xf32>
      %loop:3 = s.while(%i = %zero, %v = %flat, %kept = %shape) : <i32>, <?xf32>, <1xi32>
      cond {
        %more = s.compare LT, %i, %two : (<i32>, <i32>) -> <i1>
        s.return %more : <i1>
      } do {
        %ramp = s.dynamic_iota %kept, dim = 0 : (<1xi32>) -> <?xf32>
        %sum = s.add %v, %ramp : <?xf32>
        %next = s.add %i, %one : <i32>
        s.return %next, %sum, %kept : <i32>, <?xf32>, <1xi32>
      }
      %chosen = "s.if"(%p) ({
        %ones = s.dynamic_broadcast_in_dim %one, %loop#2, dims = [] : (<i32>, <1xi32>) -> <?xi32>
        s.return %ones : <?xi32>
      }, {
        %numbers = s.dynamic_iota %shape, dim = 0 : (<1xi32>) -> <?xi32>
        s.return %numbers : <?xi32>
      }) : (<i1>) -> <?xi32>
      return %loop#1, %chosen : <?xf32>, <?xi32>
    }
    func.func private @flat(%x: <?x?xf32>) -> <1xi32> {
      %0 = s.get_dimension_size %x, dim = 0 : (<?x?xf32>) -> <i32>
      %1 = s.get_dimension_size %x, dim = 1 : (<?x?xf32>) -> <i32>
      %2 = s.multiply %0, %1 : <i32>
      %3 = s.reshape %2 : (<i32>) -> <1xi32>
      return %3 : <1xi32>
    }""")
    for rows, choice in (3, True), (2, False):
        ramp = np.arange(4 * rows, dtype=np.int32)
        total, chosen = program(x := floats(rows, 4), np.array(choice))
        same(total, x.ravel() + 2 * ramp.astype("f"))
        same(chosen, np.ones_like(ramp) if choice else ramp)


@pytest.mark.parametrize(
    ("line", "size"),
    [
        ("s.divide %less, %three : <i32>", lambda n: int((n - 5) / 3)),
        ("s.remainder %less, %three : <i32>", lambda n: int(np.fmod(n - 5, 3))),
        ("s.divide %three, %less : <i32>", lambda n: int(3 / (n - 5)) if n != 5 else -1),
        ("s.abs %less : <i32>", lambda n: abs(n - 5)),
        ("s.sign %less : <i32>", lambda n: int(np.sign(n - 5))),
        ("s.select %is_small, %n, %three : <i1>, <i32>", lambda n: min(n, 3)),
        ("s.select %is_small, %five, %less : <i1>, <i32>", lambda n: 5 if n < 3 else n - 5),
        ("s.convert %is_small : (<i1>) -> <i32>", lambda n: int(n < 3)),
    ],
)
def test_arithmetic_on_sizes_is_that_of_the_specification(line, size):
    module = read(f"""
    func.func @main(%x: <?xf32>) -> <?xi32> {{
      %three = s.constant dense<3> : <i32>
      %five = s.constant dense<5> : <i32>
      %n = s.get_dimension_size %x, dim = 0 : (<?xf32>) -> <i32>
      %less = s.subtract %n, %five : <i32>
      %is_small = s.compare LT, %n, %three : (<i32>, <i32>) -> <i1>
      %0 = {line}
      %1 = s.add %0, %five : <i32>
      %2 = s.reshape %1 : (<i32>) -> <1xi32>
      %3 = s.dynamic_iota %2, dim = 0 : (<1xi32>) -> <?xi32>
      return %3 : <?xi32>
    }}""")
    (symbol,) = symbolic.argument_symbols(module)
    for n in range(12):
        assert symbolic.substituted(module, {symbol: n}).entry.root.dims == (size(n) + 5,)


def test_a_size_of_one_is_broadcast_at_run_time():
    add = compiled("""
    func.func @main(%x: <?x2xf32>, %y: <?x1xf32>) -> <?x2xf32> {
      %0 = chlo.broadcast_add %x, %y : (<?x2xf32>, <?x1xf32>) -> <?x2xf32>
      return %0 : <?x2xf32>
    }""")
    for rows in (3, 3), (1, 4), (4, 1), (0, 1), (1, 1):
        x, y = floats(rows[0], 2), floats(rows[1], 1)
        same(add(x, y), x + y)
    with pytest.raises(HlowError, match="must be 1 or"):
        add(floats(2, 2), floats(3, 1))


def test_the_shape_tensor_and_arith_dialects():
    program = compiled("""
    func.func @main(%x: <?x?xf32>, %y: <?xf32>) -> <?x2xf32> {
      %a = shape.shape_of %x : <?x?xf32> -> <2xindex>
      %b = shape.shape_of %y : <?xf32> -> <1xindex>
      %witness = shape.cstr_broadcastable %a, %b : <2xindex>, <1xindex>
      %sum = shape.assuming %witness -> (<?x?xf32>) {
        %both = shape.broadcast %a, %b : <2xindex>, <1xindex> -> <2xindex>
        %wide = s.dynamic_broadcast_in_dim %y, %both, dims = [1] : (<?xf32>, <2xindex>) -> <?x?xf32>
        %0 = s.add %x, %wide : <?x?xf32>
        shape.assuming_yield %0 : <?x?xf32>
      }
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %two = arith.constant 2 : i32
      %rows = tensor.dim %sum, %zero : <?x?xf32>
      %columns = tensor.extract %a[%one] : <2xindex>
      %count = arith.muli %rows, %columns : index
      %narrow = arith.index_cast %count : index to i32
      %half = arith.divsi %narrow, %two : i32
      %shape = tensor.from_elements %half, %two : <2xi32>
      %pairs = s.dynamic_reshape %sum, %shape : (<?x?xf32>, <2xi32>) -> <?x?xf32>
      %cast = tensor.cast %pairs : <?x?xf32> to <?x2xf32>
      return %cast : <?x2xf32>
    }""")
    for x, y in (floats(3, 4), floats(4)), (floats(2, 5), floats(1)):
        same(program(x, y), (x + y).reshape(-1, 2))


def test_sizes_that_no_formula_relates_are_checked():
    text = """
    func.func @main(%x: <?x2xf32>, %y: <?x3xf32>) -> <?x3xf32> {
      %n = s.get_dimension_size %y, dim = 0 : (<?x3xf32>) -> <i32>
      %rows = s.reshape %n : (<i32>) -> <1xi32>
      %three = s.constant dense<3> : <1xi32>
      %shape = s.concatenate %rows, %three, dim = 0 : (<1xi32>, <1xi32>) -> <2xi32>
      %0 = s.dynamic_reshape %x, %shape : (<?x2xf32>, <2xi32>) -> <?x3xf32>
      return %0 : <?x3xf32>
    }"""
    same(compiled(text)(x := floats(6, 2), floats(4, 3)), x.reshape(4, 3))
    for rows in 5, 7:
        with pytest.raises(HlowError, match="must be equal"):
            compiled(text)(floats(rows, 2), floats(4, 3))


def test_assertions_become_ranges_and_formulas_where_they_can():
    def asserted(*lines):
        assertions = "".join(
            f"""%{n} = s.compare {line} : (<i32>, <i32>) -> <i1>
            s.custom_call @shape_assertion(%{n}, %m) {{error_message = "bad {{0}}"}} : (<i1>, <i32>) -> ()
            """
            for n, line in enumerate(lines)
        )
        return f"""func.func @main(%x: <?xf32>, %y: <?xf32>) -> <?xf32> {{
          %four = s.constant dense<4> : <i32>
          %n = s.get_dimension_size %x, dim = 0 : (<?xf32>) -> <i32>
          %m = s.get_dimension_size %y, dim = 0 : (<?xf32>) -> <i32>
          %more = s.add %n, %four : <i32>
          {assertions}
          return %y : <?xf32>
        }}"""

    module = read(asserted("EQ, %m, %more", "LT, %n, %four"))
    assert [(x.low, x.high) for x in symbolic.argument_symbols(module)] == [(0, 3)]
    assert str(module.entry.root.shape) == "f32[x_dim0+4]"
    assert not any(map(custom_calls.is_check, module.nodes))
    with pytest.raises(HlowError, match="bad y_dim0"):
        compiled(asserted("GE, %m, %n"))(floats(3), floats(2))
    with pytest.raises(HlowError, match=r"test.mlir:\d+:.*bad"):
        read(asserted("LT, %n, %four", "GT, %n, %four"))


@pytest.mark.parametrize("is_bounded", [True, False])
def test_data_sets_a_size(is_bounded):
    text = """
    func.func @main(%x: <8xf32>, %n: <i32>) -> (<f32>, <[8]xf32>, <[8]xi32>) {
      %first = s.set_dimension_size %x, %n, dim = 0 : (<8xf32>, <i32>) -> <[8]xf32>
      %zero = s.constant dense<0.0> : <f32>
      %sum = s.reduce(%first init: %zero) applies s.add across dimensions = [0] : (<[8]xf32>, <f32>) -> <f32>
      %size = s.get_dimension_size %first, dim = 0 : (<[8]xf32>) -> <i32>
      %shape = s.reshape %size : (<i32>) -> <1xi32>
      %sums = s.dynamic_broadcast_in_dim %sum, %shape, dims = [] : (<f32>, <1xi32>) -> <?xf32>
      %share = s.divide %first, %sums : (<[8]xf32>, <?xf32>) -> <[8]xf32>
      %places = s.dynamic_iota %shape, dim = 0 : (<1xi32>) -> <[8]xi32>
      return %sum, %share, %places : <f32>, <[8]xf32>, <[8]xi32>
    }"""
    program = compiled(text if is_bounded else re.sub(r"<\[?8]?x", "<?x", text))
    for n in 3, 8, 0:
        x = np.where(np.arange(8) < n, floats(8), np.float32("nan"))
        for got, expected in zip(
            program(x, np.int32(n)), (x[:n].sum(), x[:n] / x[:n].sum(), np.arange(n, dtype="i"))
        ):
            same(got, expected)


def test_a_bounded_array_grows_in_a_loop():
    program = compiled("""
    func.func @main(%x: <[8]xf32>, %trips: <i32>) -> <[8]xf32> {
      %zero = s.constant dense<0> : <i32>
      %one = s.constant dense<1> : <i32>
      %0:2 = s.while(%i = %zero, %v = %x) : <i32>, <[8]xf32>
      cond {
        %more = s.compare LT, %i, %trips : (<i32>, <i32>) -> <i1>
        s.return %more : <i1>
      } do {
        %seven = s.constant dense<7.0> : <1xf32>
        %longer = s.concatenate %v, %seven, dim = 0 : (<[8]xf32>, <1xf32>) -> <[8]xf32>
        %next = s.add %i, %one : <i32>
        s.return %next, %longer : <i32>, <[8]xf32>
      }
      return %0#1 : <[8]xf32>
    }""")
    for size, trips in (2, 3), (5, 0), (1, 7):
        same(program(x := floats(size), np.int32(trips)), np.append(x, np.full(trips, 7, "f")))


@pytest.mark.parametrize("vector", ["<[6]xf32>", "<?xf32>"])
def test_branches_give_different_sizes(vector):
    program = compiled(f"""
    func.func @main(%p: <i1>, %x: {vector}, %y: {vector}) -> {vector} {{
      %0 = "s.if"(%p) ({{
        s.return %x : {vector}
      }}, {{
        s.return %y : {vector}
      }}) : (<i1>) -> {vector}
      return %0 : {vector}
    }}""")
    x, y = floats(2), floats(5)
    same(program(np.array(True), x, y), x)
    same(program(np.array(False), x, y), y)


@pytest.mark.parametrize("vector", ["<9xf32>", "<[9]xf32>", "<?xf32>"])
def test_a_slice_between_places_that_are_data(vector):
    program = compiled(f"""
    func.func @main(%x: {vector}, %start: <1xi32>, %limit: <1xi32>) -> <?xf32> {{
      %two = s.constant dense<2> : <1xi32>
      %0 = s.real_dynamic_slice %x, %start, %limit, %two : ({vector}, <1xi32>, <1xi32>, <1xi32>) -> <?xf32>
      return %0 : <?xf32>
    }}""")
    x = floats(9 if vector == "<9xf32>" else 8)
    for start, limit in (0, 8), (3, 8), (4, 4):
        same(program(x, np.int32([start]), np.int32([limit])), x[start:limit:2])


def test_padding_that_is_data():
    def pad(result):
        return compiled(f"""
        func.func @main(%x: <3xf32>, %low: <1xi64>, %high: <1xi64>, %inner: <1xi64>) -> {result} {{
          %zero = s.constant dense<0.0> : <f32>
          %0 = s.dynamic_pad %x, %zero, %low, %high, %inner
            : (<3xf32>, <f32>, <1xi64>, <1xi64>, <1xi64>) -> {result}
          return %0 : {result}
        }}""")

    x = np.float32([1, 2, 3])
    same(pad("<7xf32>")(x, *np.int64([[2], [0], [1]])), np.float32([0, 0, 1, 0, 2, 0, 3]))
    same(pad("<[9]xf32>")(x, *np.int64([[-1], [2], [0]])), np.float32([2, 3, 0, 0]))
    with pytest.raises(HlowError, match="dynamic_pad: data sets the size of dimension 0, so its type must"):
        pad("<?xf32>")


def test_a_convolution_and_a_gather_whose_types_fix_what_data_sets():
    program = compiled("""
    func.func @main(%x: <1x1x3xf32>, %k: <1x1x2xf32>, %pad: <1x2xi32>, %at: <1xi32>, %sizes: <3xi32>)
        -> (<1x1x3xf32>, <1x2xf32>) {
      %0 = "s.dynamic_conv"(%x, %k, %pad) {
        dimension_numbers = #stablehlo.conv<[b, f, 0]x[o, i, 0]->[b, f, 0]>,
        window_strides = array<i64: 2>, lhs_dilation = array<i64: 2>
      } : (<1x1x3xf32>, <1x1x2xf32>, <1x2xi32>) -> <1x1x3xf32>
      %1 = "s.dynamic_gather"(%x, %at, %sizes) {dimension_numbers = #stablehlo.gather<
        offset_dims = [0, 1], collapsed_slice_dims = [0], start_index_map = [2], index_vector_dim = 0>
      } : (<1x1x3xf32>, <1xi32>, <3xi32>) -> <1x2xf32>
      return %0, %1 : <1x1x3xf32>, <1x2xf32>
    }""")
    x, kernel = np.float32([[[1, 2, 3]]]), np.float32([[[1, 10]]])
    for padding, expected in ([1, 0], [10, 20, 30]), ([-2, 3], [2, 3, 0]):
        convolved, gathered = program(x, kernel, np.int32([padding]), np.int32([1]), np.int32([1, 1, 2]))
        same(convolved, np.float32([[expected]]))
        same(gathered, x[0, :, 1:])


def test_a_reshape_to_sizes_that_are_data():
    program = compiled("""
    func.func @main(%x: <[12]xf32>, %shape: <2xi32>) -> <[4]x3xf32> {
      %0 = s.dynamic_reshape %x, %shape : (<[12]xf32>, <2xi32>) -> <[4]x3xf32>
      return %0 : <[4]x3xf32>
    }""")
    same(program(x := floats(6), np.int32([2, 3])), x.reshape(2, 3))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("s.iota dim = 0 : <?xf32>", "nothing gives the size of dimension 0"),
        ("s.custom_call @f(%x) : (<?xf32>) -> <?xf32>", "nothing gives the size of dimension 0"),
        ("s.constant dense<0.0> : <?xf32>", "fixed sizes"),
        ("s.abs %x : tensor<?xf32, #stablehlo.bounds<1, 2>>", "bounds must give"),
        ("s.dynamic_iota %x, dim = 0 : (<?xf32>) -> <?xf32>", "must be 1 integers"),
        ("s.abs %x : (<?xf32>) -> <?x?xf32>", "but its type says"),
    ],
)
def test_refusals(line, cause):
    with pytest.raises(HlowError, match=rf"^test.mlir:2:\d+: .*{cause}"):
        read(f"func.func @main(%x: <?xf32>) -> <?xf32> {{\n  %0 = {line}\n  return %0 : <?xf32>\n}}")
