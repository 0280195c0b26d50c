"""SavedModels, Keras models and frozen graphs, against TensorFlow's own eager results."""

import gzip
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner
from keras import layers
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import hlow
from hlow import HlowError
from hlow.cli.compile import compile_command
from hlow.cli.run import run

random = np.random.default_rng(0)


def values(*dims):
    return random.standard_normal(dims, np.float32)


def assert_close(got, want):
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


def sequential(shape, *stack, dtype="float32"):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape, dtype=dtype, name="x"), *stack])


def concrete(function, *shapes):
    return tf.function(function, autograph=False).get_concrete_function(*map(tf.TensorSpec, shapes))


@pytest.fixture(scope="module")
def dense():
    return sequential((4,), layers.Dense(300, "gelu"), layers.Dropout(0.5), layers.Dense(3, "softmax"))


@pytest.fixture(scope="module")
def folder(dense, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model"
    dense.export(path, verbose=False)
    return path


def attention():
    x = keras.Input((None, 8), name="x")
    mixed = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    return keras.Model(x, layers.GlobalAveragePooling1D()(mixed))


MODELS = {
    "images": lambda: sequential(
        (None, None, 1),
        layers.Conv2D(4, 3, strides=2, padding="same"),
        layers.BatchNormalization(),
        layers.MaxPool2D(padding="same"),
        layers.GlobalAveragePooling2D(),
    ),
    "recurrent": lambda: sequential((5, 3), layers.LSTM(4, return_sequences=True), layers.Flatten()),
    "attention": attention,
}


@pytest.mark.parametrize("name", MODELS)
def test_one_module_serves_every_size_of_a_keras_model(name):
    model = MODELS[name]()
    module = hlow.parse(model)
    assert str(module.entry.parameters[0].shape).startswith("f32[batch,")
    compiled = hlow.compile(module)
    for sizes in ((2, 7, 10), (3, 8, 9)):
        x = values(*(size or other for size, other in zip(model.input_shape, (*sizes, 0))))
        assert_close(compiled(x), model(x))


def test_a_saved_model_from_its_folder_or_loaded_can_be_saved(dense, folder, tmp_path):
    hlow.compile(folder).save(tmp_path / "m.hlow")
    for compiled in (hlow.load(tmp_path / "m.hlow"), hlow.compile(tf.saved_model.load(folder))):
        assert not compiled.state and not compiled.functions  # Keras's two signatures are one function.
        for x in (values(3, 4), values(0, 4)):
            assert_close(compiled(x), dense(x))


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_a_keras_file_is_told_by_its_content(dense, tmp_path, suffix):
    dense.save(path := tmp_path / f"model{suffix}")
    x = values(2, 4)
    assert_close(hlow.compile(path.rename(tmp_path / "model.bin"), "reference")(x), dense(x))


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_a_keras_file_may_hold_no_python_code(tmp_path, suffix):
    sequential((4,), layers.Lambda(lambda x: x * 2)).save(path := tmp_path / f"model{suffix}")
    with pytest.raises(HlowError, match="Keras cannot load.*arbitrary code"):
        hlow.compile(path)


def test_several_inputs_share_the_batch():
    a, b = keras.Input((2,), name="a"), keras.Input((3,), name="b")
    model = keras.Model({"b": b, "a": a}, layers.Dense(2)(layers.Concatenate()([a, b])))
    compiled, x, y = hlow.compile(model, "reference"), values(5, 2), values(5, 3)
    assert "(f32[batch,2], f32[batch,3]) -> f32[batch,2]" in repr(compiled)
    assert_close(compiled(x, y), model({"a": x, "b": y}))


class Totals(tf.Module):
    def __init__(self):
        self.scale, self.total = tf.Variable([1.0, 2.0], name="scale"), tf.Variable([10.0, 0.0], name="total")

    @tf.function(input_signature=[tf.TensorSpec([None, 2])])
    def add(self, x):
        return self.total.assign_add(tf.reduce_sum(x * self.scale, 0))

    @tf.function(input_signature=[tf.TensorSpec([None, 2])])
    def add_last(self, x):
        return self.total.assign_add(x[-1])

    @tf.function(input_signature=[])
    def read(self):
        return self.total * self.scale


def test_signatures_are_functions_over_one_state(tmp_path):
    totals = Totals()
    tf.saved_model.save(
        totals, tmp_path, {name: getattr(totals, name) for name in ("add", "add_last", "read")}
    )
    compiled = hlow.compile(tmp_path)
    assert list(compiled.state) == ["total"]
    for name, x in (("add", values(3, 2)), ("add_last", values(4, 2)), ("add", values(1, 2))):
        assert_close(compiled.functions[name](x), getattr(totals, name)(x))
    assert_close(compiled.functions["read"](), totals.read())
    compiled.state.reset()
    assert_close(compiled.functions["read"](), [10, 0])


def test_saving_a_concrete_function_takes_its_variables_as_they_are_then(tmp_path):
    totals, x = Totals(), np.ones((3, 2), np.float32)
    live = hlow.compile(totals.add.get_concrete_function())
    totals.scale.assign([2, 3])
    assert_close(live(x), [16, 9])
    live.save(tmp_path / "add.hlow")
    saved = hlow.load(tmp_path / "add.hlow")
    totals.scale.assign([0, 0])
    assert_close(saved(x), [22, 18])
    assert_close(saved.state["total"], [22, 18])
    assert_close(totals.total, [16, 9])


# The bridge takes a bound for the size in each of these.
MISREAD = {
    "last": lambda x: x[-1],
    "ones": lambda x: tf.reduce_sum(tf.ones_like(x) * 2),
    "mask": lambda x: tf.boolean_mask(x, x[:, 0] > 0),
    "limit": lambda x: tf.reduce_sum(x[:1500], 0),
    "remainder": lambda x: tf.image.extract_patches(
        x[None, ..., None], [1, 3, 1, 1], [1, 2, 1, 1], [1] * 4, "SAME"
    ),
    "capped size": lambda x: tf.eye(tf.minimum(tf.shape(x)[0], 3)),
    "squeeze": lambda x: tf.reshape(tf.reduce_sum(tf.squeeze(x), 0), [-1]),
}


@pytest.mark.parametrize("name", MISREAD)
def test_what_the_bridge_cannot_do_for_every_size_is_compiled_for_each(name):
    compiled = hlow.compile(concrete(MISREAD[name], [None, 2]), "reference")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (1, 5, 6, 5, 1600):
            x = values(rows, 2)
            np.testing.assert_allclose(compiled(x), MISREAD[name](tf.constant(x)), atol=1e-3, strict=True)
    assert [each.category for each in caught].count(hlow.RecompilationWarning) == 1


def test_a_function_that_takes_only_even_sizes_is_one_module():
    module = hlow.parse(concrete(lambda x: tf.reduce_sum(tf.reshape(x, [-1, 2]), 1), [None]))
    x = values(6)
    assert_close(hlow.compile(module, "reference")(x), x[::2] + x[1::2])


def test_a_function_with_no_fixed_size_or_constant():
    x, y = values(3), values(3)
    assert_close(hlow.compile(concrete(tf.add, [None], [None]), "reference")(x, y), x + y)


def test_such_a_function_is_saved_once_its_shapes_are_given(tmp_path):
    function, path = concrete(lambda x: x[-1], [None, 2]), tmp_path / "last.hlow"
    with pytest.raises(HlowError, match=r"StridedSlice.*shapes=\{'x': \(8, 2\)\}.*--shape x=8,2"):
        hlow.compile(function).save(path)
    assert not list(tmp_path.iterdir())
    hlow.compile(hlow.from_tensorflow(function, shapes={"x": (8, 2)})).save(path)
    x = values(8, 2)
    assert_close(hlow.load(path)(x), x[-1])


@pytest.fixture(scope="module")
def graph():
    with tf.Graph().as_default() as made:
        x, y = (tf.compat.v1.placeholder(tf.float32, [None, 2], name) for name in "xy")
        tf.multiply(tf.nn.relu(x, name="hidden"), y, name="product")
        tf.split(y, 2, 1, name="halves")
    return made.as_graph_def()


def test_a_graph_in_every_form(graph):
    x, y, data = values(3, 2), values(3, 2), graph.SerializeToString()
    for form in (graph, data, gzip.compress(data), str(graph), b"# a comment\n" + str(graph).encode()):
        results = hlow.compile(form, "reference")(x, y)
        np.testing.assert_array_equal(np.hstack(results), np.hstack([np.maximum(x, 0) * y, y]))
    hidden = hlow.compile(hlow.from_tensorflow(data, outputs=["hidden:0"]), "reference")
    assert_close(hidden(x), np.maximum(x, 0))


def test_a_frozen_function(dense):
    frozen = convert_variables_to_constants_v2(concrete(lambda x: dense(x), [None, 4]))
    x = values(5, 4)
    assert_close(hlow.compile(frozen.graph.as_graph_def().SerializeToString(), "reference")(x), dense(x))


def test_the_commands(dense, folder, graph, tmp_path):
    def invoke(command, *arguments):
        return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False).output

    np.save(tmp_path / "x.npy", x := values(3, 4))
    invoke(run, folder, tmp_path / "x.npy", "-o", tmp_path / "out.npz")
    assert_close(np.load(tmp_path / "out.npz")["out0"], dense(x))
    invoke(compile_command, folder, "--bound", "batch=8", "-o", tmp_path / "dense.o")
    assert "batch" in (tmp_path / "dense.h").read_text()
    (tmp_path / "graph.pb").write_bytes(graph.SerializeToString())
    assert "f32[7,1]" in invoke(run, tmp_path / "graph.pb", "--graph-output", "halves:1", "--shape", "y=7,2")


def test_refusals(dense, folder, graph, tmp_path):
    with tf.Graph().as_default() as unfrozen:
        tf.identity(tf.Variable(1.0, name="w"), name="y")
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01")
    for model, options, message in [
        (graph, {"outputs": ["nothing"]}, "no tensor 'nothing'.*product:0"),
        (graph, {"outputs": 3}, "list of the names"),
        (graph, {"shapes": {"z": (1, 2)}}, "no argument 'z': it has x, y"),
        (graph, {"shapes": {"x": (1, 3)}}, r"its shape cannot be \(1, 3\)"),
        (dense, {"outputs": ["y"]}, "only a GraphDef's outputs"),
        (unfrozen.as_graph_def(), {}, "not frozen: it has the variable w"),
        ('node { name: "x" op: "NoSuchOp" }', {}, "cannot import.*NoSuchOp"),
        ('node { name: "x" op: ', {}, "damaged"),
        (keras.Sequential([layers.Dense(2)]), {}, "does not know its inputs"),
        (tmp_path, {}, "cannot load this SavedModel"),
        (b"\x89HDF and no more", {}, "Keras cannot load"),
        (concrete(lambda x: x, None), {}, "no known rank.*--shape x="),
        ("x = f32[] parameter(0)\n", {}, "no TensorFlow model"),
    ]:
        with pytest.raises(HlowError, match=message):
            hlow.from_tensorflow(model, **options)
