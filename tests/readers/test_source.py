import gzip
import importlib.util
import io

import jax
import numpy as np
import pytest
from support.oracle import assert_identical

import hlow
from hlow import HlowError
from hlow.readers import source
from hlow.reference import evaluate

X = np.array([1, -2, 3], np.float32)
LOWERED = jax.jit(lambda x: x * x - x).lower(X)
TEXTS = {
    "hlo": LOWERED.as_text("hlo"),
    "headless": LOWERED.as_text("hlo").partition("\n")[2],
    "stablehlo": LOWERED.as_text(debug_info=True),
}
WRAPPINGS = {
    "text": lambda text: text,
    "bytes": lambda text: text.encode(),
    "leading newline": lambda text: b"\n" + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "doubled crlf": lambda text: text.replace("\n", "\r\r\n"),
    "trailing spaces": lambda text: text.replace("\n", " \n"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "utf-16 that starts as a proto does": lambda text: f"\n{text}".encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252 in a log": lambda text: f"took 3 \xb5s\n{text}".encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "gzip in members": lambda text: gzip.compress(text[:50].encode()) + gzip.compress(text[50:].encode()),
    "fence": lambda text: f"This HloModule fails, I don't know why:\n```mlir\n{text}\n```\nx = f32[] oops\n",
    "log": lambda text: f'WARNING: no "GPU found\nsizes = [1]\n{text}\nDone (100%) in 3 s\n',
    "glog": lambda text: "".join(f"I0102 03:04:05.6   78 dump.cc:9] {line}\n" for line in text.split("\n")),
    "log with braces": lambda text: f'{text}\nresult: {{"loss": 1}}\n# 5%d\n',
    "colour": lambda text: f"\x1b[32m{text}\x1b[0m",
    "ctrl-z": lambda text: text + "\r\n\x1a",
}


def check(program):
    assert_identical(evaluate(hlow.parse(program).entry, [X]), X * X - X)


def bytecode():
    buffer = io.BytesIO()
    LOWERED.compiler_ir().operation.write_bytecode(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize("form", TEXTS)
@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.filterwarnings("error")
def test_untidy_text(form, wrapping):
    check(WRAPPINGS[wrapping](TEXTS[form]))


def test_the_first_of_two_modules_is_read():
    line = TEXTS["hlo"].count("\n") + 2
    with pytest.warns(UserWarning, match=f"<text>:{line}: a second module"):
        check(f"Compiling {TEXTS['hlo']}\nThen HloModule other\nENTRY e {{\n c = f32[] constant(1)\n}}")


def test_the_first_of_two_mlir_modules_is_read():
    other = jax.jit(lambda x: -x).lower(X).as_text(debug_info=True)
    for between in ("// -----", "and then:"):
        text = f"{TEXTS['stablehlo']}\n{between}\n{other}"
        with pytest.warns(UserWarning, match="a second module"):
            module = hlow.parse(text)
        check(module)
        assert str(module) == str(hlow.parse(TEXTS["stablehlo"]))


def test_mlir_may_start_with_a_type_alias():
    check(f"!vector = tensor<3xf32>\n{LOWERED.as_text().replace('tensor<3xf32>', '!vector')}")


def test_computations_may_follow_the_entry():
    check("""ENTRY e { x = f32[3] parameter(0)  r = f32[3] call(x), to_apply=f }
    f (x: f32[3]) -> f32[3] { x = f32[3] parameter(0)  r = f32[3] subtract(multiply(x, x), x) }
    Done (time: 3 s)""")


def test_a_label_before_an_mlir_module_leaves_its_header_whole():
    text = LOWERED.as_text().replace("num_replicas = 1", "num_replicas = 2")
    module = hlow.parse(f"INFO:absl:lowered to {text}")
    assert (module.name, module.devices.replicas) == ("jit__lambda", 2)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("HloModule jit(f), replica_count=2\nENTRY e {\n c = f32[] constant(1)\n}", 1),
        ("HloModule m\nf {\n c = f32[] constant(1)\n}\nentry e { ROOT c = f32[] constant(2) }", 5),
        ("func.func @f() { return }\nfnuc @main(%x: tensor<f32>) { return }", 2),
        ("module { func.func @f() { return } }\nfunc.func @main() { return }", 1),
    ],
)
def test_a_mistyped_part_does_not_pass_for_a_log(text, line):
    with pytest.raises(HlowError, match=f"^<text>:{line}:"):
        hlow.parse(text)


def test_files_are_told_by_content(tmp_path):
    path = tmp_path / "a {proto}.mlir"
    path.write_bytes(gzip.compress(LOWERED.compiler_ir("hlo").as_serialized_hlo_module_proto()))
    check(path)
    check(str(path))


def test_objects():
    module = hlow.parse(LOWERED)
    check(module)
    assert module.entry.root.metadata.source_file == __file__
    assert hlow.parse(module) is module


def test_one_line_of_text_is_not_a_path():
    assert hlow.parse("c = s32[] constant(7)").entry.root.attrs["value"] == 7


def test_errors_count_the_lines_of_the_file(tmp_path):
    path = tmp_path / "bug.md"
    path.write_bytes(b"Look:\r\n```\r\nx = f32[] parameter(0)\r\n y = f32[] warp(x)\r\n```")
    with pytest.raises(HlowError, match=r"bug\.md:4:2: unsupported op"):
        hlow.parse(path)


def test_bytecode_and_portable_artifacts():
    check(bytecode())
    check(jax.export.export(jax.jit(lambda x: x * x - x))(X).mlir_module_serialized)


def test_damaged_bytecode():
    data = bytecode()
    with pytest.raises(HlowError, match="cannot decode this MLIR bytecode"):
        hlow.parse(data[:40] + b"\xff" * 20 + data[60:])


def test_bytecode_without_jax(monkeypatch):
    data = bytecode()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(HlowError, match="pip install jax"):
        hlow.parse(data)


def test_gzip_is_bounded(monkeypatch):
    monkeypatch.setattr(source, "MAX_SOURCE_BYTES", 1000)
    with pytest.raises(HlowError, match="at most 1,000 bytes"):
        hlow.parse(gzip.compress(bytes(10**6)))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("missing.hlo", "cannot read missing.hlo: No such file"),
        (".", "cannot read .: "),
        ("a\0b", "cannot read"),
        ("", "is empty"),
        (b" \n", "is empty"),
        ("Dear reader,\nthere is no program here.", "is not a program"),
        (b"\x89PNG\r\n\x1a\n\0\0", "is not a program"),
        (gzip.compress(TEXTS["hlo"].encode(), mtime=0)[:-20], "damaged gzip"),
        (None, "from a NoneType"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_not_a_program(program, message):
    with pytest.raises(HlowError, match=message):
        hlow.parse(program)
