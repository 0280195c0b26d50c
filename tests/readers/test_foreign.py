"""A model in another format is refused by name, with the way in and none of its bytes."""

import io
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import hlow

WEIGHTS = np.random.default_rng(0).bytes(1 << 16) + b"\n#a = 1\n"


def field(number, value):
    """One field of a protocol buffer: a number, or bytes."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def archive(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        for name in names:
            file.writestr(name, WEIGHTS)
    return buffer.getvalue()


def npy():
    np.save(buffer := io.BytesIO(), np.ones(3))
    return buffer.getvalue()


ATTRIBUTE = field(5, field(1, b"dtype") + field(2, field(6, 1)))
GRAPH_DEF = field(1, field(1, b"x") + field(2, b"Placeholder") + ATTRIBUTE) + field(4, field(1, 1))
FILES = {
    "ONNX.*torch.export": field(1, 10) + field(2, b"pytorch") + field(7, field(5, field(9, WEIGHTS))),
    "part of a TensorFlow SavedModel.*folder": field(1, 1) + field(2, field(2, GRAPH_DEF)),
    r"\.pt2.*torch.export.load": archive("m/data/weights/weight_0", "m/archive_format"),
    "checkpoint.*torch.export.export": archive("m/data.pkl", "m/data/0"),
    "Lite": b"\x1c\0\0\0TFL3" + WEIGHTS,
    "arrays": npy(),
    "arrays.*input": archive("x.npy"),
    "arrays.*after": safetensors.numpy.save({"x": np.ones(3)}),
    "found binary data": b"\x7fELF\x02" + WEIGHTS,
    "not a program.*binary": b"\x01\x02\x03",
}


@pytest.mark.parametrize("words", FILES)
def test_the_refusal_names_the_format(words):
    with pytest.raises(hlow.HlowError, match=words) as refusal:
        hlow.compile(FILES[words])
    message = str(refusal.value)
    assert message.isascii() and message.isprintable() and "\\x" not in message


def test_without_tensorflow_its_models_say_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    (tmp_path / "saved_model.pb").touch()
    for kind, model in [
        ("SavedModel", tmp_path),
        ("GraphDef", GRAPH_DEF),
        ("GraphDef", 'node {\n  name: "x"\n  op: "Placeholder"\n}\n'),
        ("Keras model", archive("config.json", "model.weights.h5")),
        ("Keras model", b"\x89HDF\r\n"),
    ]:
        with pytest.raises(hlow.HlowError, match=rf"is a {kind}.*install hlow\[tensorflow\]"):
            hlow.compile(model)
