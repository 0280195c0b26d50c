import ml_dtypes
import numpy as np
import pytest
import scipy.special
from support import ROOT

import hlow
from hlow.explain import op_pages
from hlow.explain.attribute_reference import attribute_meaning
from hlow.explain.instruction import Instructions, explain_text
from hlow.explain.op_reference import ENTRIES
from hlow.hlo import ops
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.text.printer import show_shape
from hlow.hlo.text.syntax import FIELDS

CALLEES = {"add": np.add, "double": lambda x: x + x, "is_small": lambda x: x < 9}
HARDER = [
    "f32[4,2,3] broadcast(f32[3,4] x), dimensions={2,0}",
    "f32[2,3] broadcast(f32[] x), dimensions={}",
    "s32[9] divide(s32[9] x, s32[9] y)",
    "f32[2] constant({-inf, nan})",
    "bf16[4] convert(f32[4] x)",
    "f32[8] pad(f32[3] x, f32[] fill), padding=1_2_1",
    "f32[2,5,4] dot(f32[3,2,5] x, f32[2,4,3] y), lhs_batch_dims={1}, rhs_batch_dims={0}, "
    "lhs_contracting_dims={0}, rhs_contracting_dims={2}",
    "f32[4,5] dot(f32[3,4] x, f32[5,3] y), lhs_contracting_dims={0}, rhs_contracting_dims={1}",
    "f32[2,4,3,5] convolution(f32[2,6,5,3] x, f32[4,3,3,2] w), window={size=3x2 stride=2x1 pad=1_1x0_1}, "
    "dim_labels=b01f_oi01->bf01",
    "f32[4,2,3]{0,2,1} bitcast(f32[6,4]{1,0} x)",
    "f32[2,2,3] gather(f32[8,3] x, s32[2,2] rows), offset_dims={2}, collapsed_slice_dims={0}, "
    "start_index_map={0}, index_vector_dim=2, slice_sizes={1,3}",
]


def test_every_op_and_attribute_is_described():
    assert not ops.BY_NAME.keys() - ENTRIES.keys()
    assert not [
        (op, x.key) for op, fields in FIELDS.items() for x in fields if not attribute_meaning(op, x.key)
    ]


def test_the_docs_are_in_step_with_the_op_table():
    text = (ROOT / "docs/ops.md").read_text()
    assert text == op_pages.markdown() + "\n", "run: python -m hlow.explain.op_pages > docs/ops.md"


def _random(rng, shape, opcode, name):
    if not isinstance(shape, ArrayShape):
        return tuple(_random(rng, element, opcode, name) for element in shape.elements)
    if shape.dtype.is_float:
        values = rng.uniform(0.1, 0.9, shape.dims) + (opcode == "acosh")
        values = values * 9 - 4 if opcode.startswith(("round", "convert", "sign", "remainder")) else values
        return (values @ values.T + np.eye(3) if opcode == "cholesky" else values).astype(shape.dtype.numpy)
    is_signed = name == "x" and shape.dtype.kind == "signed"
    return np.asarray(rng.integers(*(-99, 99) if is_signed else (1, 6), shape.dims)).astype(shape.dtype.numpy)


EXAMPLES = [page.example for page in map(op_pages.op_page, ENTRIES) if page.example]


@pytest.mark.parametrize("example", EXAMPLES + [f"r = {text}" for text in HARDER])
def test_an_example_is_valid_and_its_numpy_computes_the_same(example):
    found = Instructions(f"{op_pages.EXAMPLE_CALLEES}ENTRY main {{ {example} }}")
    (place,) = found.named("r")
    call, numpy = found.call(*place), found.explain(*place).numpy
    stated = zip(call.operands, call.operand_shapes)
    head = "".join(f"{x} = {show_shape(s)} parameter({n})\n" for n, (x, s) in enumerate(stated))
    module = hlow.parse(f"HloModule m\n{op_pages.EXAMPLE_CALLEES}ENTRY main {{ {head} ROOT {example} }}")
    assert module.entry.root.shape == call.shape
    if not numpy or call.opcode == "rng":
        assert example in EXAMPLES
        return
    rng = np.random.default_rng(0)
    arguments = [_random(rng, x.shape, call.opcode, x.name) for x in module.entry.parameters]
    scope = {"np": np, "scipy": scipy, "ml_dtypes": ml_dtypes, "arguments": arguments, **CALLEES}
    exec(numpy, scope := scope | dict(zip(call.operands, arguments)))
    got, wanted = scope["r"], hlow.compile(module, "reference")(*arguments)
    for x, y in zip(got, wanted, strict=True) if isinstance(wanted, tuple) else [(got, wanted)]:
        assert np.shape(x) == y.shape
        np.testing.assert_allclose(np.asarray(x).astype(complex), y.astype(complex), rtol=1e-5, atol=1e-6)


def test_a_tensorflow_argument_is_explained(cli):
    out = cli("""explain '%arg0.0.0 = s32[] parameter(0), metadata={op_name="XLA_Args"}'""")
    for words in ("one 32-bit signed integer", "argument number 0", "TensorFlow's mark", "= arguments[0]"):
        assert words in out


def test_every_part_of_an_instruction_of_xla_is_explained():
    (found,) = explain_text(
        "ROOT %f.1 = bf16[8,128]{0,1:T(8,128)} ragged-all-to-all-start(%p), channel_id=1, novel={1}, "
        "sharding={devices=[2,1]<=[2]}, metadata={stack_frame_id=3}"
    )
    parts = dict(found.parts)
    assert (
        "column-major" in parts["{0,1}"]
        and "2 KiB" in parts["bf16[8,128]"]
        and "tiling" in parts[":T(8,128)"]
    )
    assert (
        "asynchronous ragged-all-to-all" in parts["ragged-all-to-all-start"]
        and "does not interpret" in parts["novel={1}"]
    )
    assert {"ROOT", "%p", "channel_id=1", "sharding={devices=[2,1]<=[2]}", "  stack_frame_id"} <= parts.keys()


@pytest.mark.parametrize(
    "subject, message",
    [
        ("exp", "did you mean exponential"),
        ("absent.hlo", "cannot read absent.hlo"),
        ("'a = f32[2] add(x, y'", "never closed"),
        ("'a = f32[2] frobnicate(x)'", "no op named 'frobnicate'"),
        ("'a = add(x, y)'", "expected a shape"),
        ("add --instruction a", "needs a program"),
        ("add --module a", "needs a folder"),
        ("p.hlo --diff fuse --html page.html", "only one of"),
        ("x = 'f32[] parameter(0)'", "needs quotes"),
        (".", "holds no HLO text"),
    ],
)
def test_refusals(cli, subject, message):
    assert message in cli(f"explain {subject}", 2)
