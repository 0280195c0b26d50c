"""The ops and spellings that JAX does not emit on a CPU."""

import numpy as np
import pytest
from support.oracle import assert_close, assert_identical
from support.stablehlo_text import one_op, read, run

from hlow.hlo.ir import Alias

A = np.arange(6, dtype=np.float32).reshape(2, 3)
V = np.float32([1, -np.inf, np.inf])


def type_of(array):
    name = {"float32": "f32", "int32": "i32", "bool": "i1"}[array.dtype.name]
    return f"<{''.join(f'{size}x' for size in array.shape)}{name}>"


def apply(head, want, *operands):
    types = [type_of(x) for x in operands]
    return run(one_op(f"{head} : ({', '.join(types)}) -> {type_of(want)}", *types), *operands)


CASES = [
    ("s.broadcast_in_dim %a, dims = [2, 0]", np.repeat(A.T[:, None], 4, 1), A),
    ("s.broadcast_in_dim %a, dims = [1, 0]", np.tile(A[:1].T, 5), A[:1]),
    ("s.broadcast %a, sizes = [2]", np.stack([A, A]), A),
    ('"mhlo.transpose"(%a) {permutation = dense<[1, 0]> : <2xi64>}', A.T, A),
    ("s.select %a, %b, %c", -A, np.array(False), A, -A),
    ("s.clamp %a, %b, %c", A.clip(1, 4), np.float32(1), A, np.float32(4)),
    ("s.compare LT, %a, %b, TOTALORDER", np.array(True), np.float32(-0.0), np.float32(0)),
    ("s.dot %a, %b", A @ A[0], A, A[0]),
    ('s.einsum %a, %b, config = "ij,kj->kji"', np.einsum("ij,kj->kji", A, A + 1), A, A + 1),
    ('"s.unary_einsum"(%a) {einsum_config = "ij->j"}', A.sum(0), A),
    (
        '"s.torch_index_select"(%a, %b) {dim = 1 : i64, batch_dims = 0 : i64}',
        A[:, [2, 0]],
        A,
        np.int32([2, 0]),
    ),
    ('"s.torch_index_select"(%a, %b) {dim = 1, batch_dims = 1}', A[[0, 1], [2, 0]], A, np.int32([2, 0])),
    ("s.get_dimension_size %a, dim = 1", np.int32(3), A),
    ("s.dynamic_reshape %a, %b", A.reshape(3, 2), A, np.int32([3, 2])),
    ("s.cholesky %a, lower = true", np.float32([[2]]), np.float32([[4]])),
    ('s.custom_call @Sharding(%a) {mhlo.sharding = "{replicated}"}', A, A),
    ('s.custom_call @"reduce-scatter-start"(%a)', A, A),
    ('s.custom_call @"all-gather-done"(%a)', A, A),
    *(
        (
            's.custom_call @"collective-permute-start"(%a) {mhlo.frontend_attributes = '
            f'{{async_collective_config = "{{\\22permutation\\22: {pairs}}}"}}}}',
            want,
            A,
        )
        for pairs, want in (([[0, 0]], A), ([], 0 * A))
    ),
    ('"s.cross-replica-sum"(%a) {replica_groups = dense<0> : <1x1xi64>}', A, A),
    ('"s.collective_permute"(%a) {source_target_pairs = dense<> : <0x2xi64>}', A * 0, A),
    ("chlo.broadcast_add %a, %b", A + A[1], A, A[1]),
    ("chlo.broadcast_subtract %a, %b {broadcast_dimensions = array<i64: 0>}", A - A[:, :1], A, A[:, 0]),
    (
        "chlo.broadcast_compare %a, %b {comparison_direction = #chlo<comparison_direction GT>}",
        A > 2,
        A,
        A[:1, 2:],
    ),
    ('"chlo.constant_like"(%a) {value = 0xFF800000 : f32}', np.full_like(A, -np.inf), A),
    ("chlo.is_inf %a", np.isinf(V), V),
    ("chlo.is_neg_inf %a", np.isneginf(V), V),
    ("chlo.is_pos_inf %a", np.isposinf(V), V),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0][:40])
def test_one_op(case):
    assert_identical(apply(*case), case[1])


def ragged(numbers, want, *operands):
    head = f'"chlo.ragged_dot"(%a, %b, %c) {{ragged_dot_dimension_numbers = #chlo.ragged_dot<{numbers}>}}'
    assert_close(apply(head, want, *operands), want)


def test_ragged_dot_keeps_an_infinity_within_its_group():
    lhs, rhs = np.ones((4, 2), np.float32), np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    rhs[1, 0, 0] = np.inf
    want = np.concatenate([lhs[:1] @ rhs[0], lhs[1:3] @ rhs[1], np.zeros((1, 3), np.float32)])
    numbers = "lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [1], "
    ragged(
        numbers + "lhs_ragged_dimensions = [0], rhs_group_dimensions = [0]", want, lhs, rhs, np.int32([1, 2])
    )


def test_ragged_dot_along_a_contracting_dimension_with_a_batch():
    lhs, rhs = np.random.default_rng(0).normal(size=(2, 2, 5, 5)).astype(np.float32)
    spans = [[slice(0, 2), slice(0, 1)], [slice(2, 5), slice(1, 3)]]
    rhs = rhs.transpose(1, 0, 2)
    want = np.array([[lhs[b][:, span] @ rhs[span, b] for b, span in enumerate(group)] for group in spans])
    numbers = """lhs_batching_dimensions = [0], rhs_batching_dimensions = [1], lhs_ragged_dimensions = [2],
        lhs_contracting_dimensions = [2], rhs_contracting_dimensions = [0]"""
    ragged(numbers, want, lhs, rhs, np.int32([[2, 3], [1, 2]]))


def test_sizes_may_be_computed_from_constants():
    text = """func.func @main(%x: <3xf32>, %fill: <f32>, %start: <1xi32>) -> <2xf32> {
      %size = s.get_dimension_size %x, dim = 0 : (<3xf32>) -> <i32>
      %three = s.reshape %size : (<i32>) -> <1xi32>
      %one = s.constant dense<1> : <1xi32>
      %two = s.subtract %three, %one : <1xi32>
      %padded = s.dynamic_pad %x, %fill, %two, %one, %one
        : (<3xf32>, <f32>, <1xi32>, <1xi32>, <1xi32>) -> <8xf32>
      %limit = s.add %start, %three : <1xi32>
      %0 = s.real_dynamic_slice %padded, %start, %limit, %two
        : (<8xf32>, <1xi32>, <1xi32>, <1xi32>) -> <2xf32>
      return %0 : <2xf32>
    }"""
    assert_identical(run(text, A[1], np.float32(9), np.int32([4])), A[1, 1:])


def test_tuples_tokens_aliases_and_comments():
    text = """!pair = tuple<<f32>, !s.token>  // an alias
    module @m attributes {mhlo.input_output_alias = [{alias = {kind = "may_alias",
        parameter_index = array<i64>, parameter_number = 0 : i64}, output_index = array<i64>}]} {
      func.func private @"odd name"(%t: !pair) -> <f32> {
        %0 = s.get_tuple_element %t[0] : (!pair) -> <f32>
        return %0 : <f32>
      }
      func.func @only_public(%x: <f32> {jax.arg_info = "x"}, %y: <f32> {jax.buffer_donor = true}) -> <f32> {
        %token = s.create_token : !s.token  // %y is unused
        %t = s.tuple %x, %token : !pair
        %0 = call @"odd name"(%t) : (!pair) -> <f32>
        %1 = call @"odd name"(%t) : (!pair) -> <f32>
        %2 = mhlo.add %0, %1 : <f32>
        return %2 : <f32>
      }
    }"""
    module = read(text)
    assert (module.name, module.aliases, module.donors) == ("m", (Alias((), 0),), (1,))
    assert len(module.computations) == 2
    assert run(text, np.float32(2), np.float32(0)) == 4


def test_an_unspecified_api_version_is_the_original_one():
    module = read(one_op("s.custom_call @f(%a) {api_version = 0 : i32} : (<f32>) -> <f32>", "<f32>"))
    assert module.entry.root.attrs["api_version"] == "API_VERSION_ORIGINAL"
    assert 'custom-call(%a), custom_call_target="f"\n' in str(module)


@pytest.mark.parametrize(
    "attribute", ["{value = dense<[1, 2]> : <2xi32>}", "<{value = dense<[1, 2]> : <2xi32>}>"]
)
def test_a_constant_with_empty_parentheses(attribute):
    assert run(one_op(f"s.constant() {attribute} : () -> <2xi32>")).tolist() == [1, 2]


@pytest.mark.parametrize(
    "op",
    [
        "mhlo.xla.rng_get_and_update_state {delta = 5 : i64}",
        '"mhlo.xla.rng_get_and_update_state"() {delta = 5 : i64} : () -> <2xui64>',
        "s.custom_call @mhlo.xla.rng_get_and_update_state() {mhlo.attributes = {delta = 5}} : () -> <2xui64>",
    ],
)
def test_the_random_state_advances(op):
    text = f"""func.func @main() -> <2xui64> {{
      %before = {op}
      %after = {op}
      %step = s.subtract %after, %before : <2xui64>
      return %step : <2xui64>
    }}"""
    assert run(text).tolist() == [5, 0]


def test_a_pinned_array_is_a_value():
    text = """func.func @main(%a: tensor<2x3xf32>) -> tensor<2x3xf32> {
      %pinned = stablehlo.custom_call @Pin(%a) : (tensor<2x3xf32>) -> memref<2x3xf32, 1 : i32>
      %b = stablehlo.custom_call @Unpin(%pinned) : (memref<2x3xf32, 1 : i32>) -> tensor<2x3xf32>
      return %b : tensor<2x3xf32>
    }"""
    assert_identical(run(text, A), A)
