"""Concrete functions, against NumPy and TensorFlow's own eager results."""

import numpy as np
import pytest
import tensorflow as tf

import hlow

random = np.random.default_rng(0)


def test_a_pure_function_with_nested_static_and_unused_arguments(tmp_path):
    table = random.standard_normal(100, np.float32)

    @tf.function
    def f(x, unused, times, more):
        for _ in tf.range(times):
            x = tf.tanh(x) + more["y"]
        return {"b": x, "a": x * table, "none": None}

    x, y = random.standard_normal((2, 100), np.float32)
    function = f.get_concrete_function(
        tf.TensorSpec([100]), tf.TensorSpec([7]), 3, {"y": tf.TensorSpec([100])}
    )
    hlow.compile(function).save(tmp_path / "f.hlow")
    a, b = hlow.load(tmp_path / "f.hlow")(tf.constant(x), np.zeros(7, "f"), y)
    for _ in range(3):
        x = np.tanh(x.astype(float)) + y
    np.testing.assert_allclose([a, b], [x * table, x], atol=1e-5)


def test_variables_are_read_at_each_call_and_updated():
    def model():
        weights, steps, rate = tf.Variable(np.ones((3, 2), "f")), tf.Variable(0), tf.Variable(0.1)
        targets = tf.constant(np.arange(400, dtype="f").reshape(200, 2) / 400)

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((x @ weights - targets) ** 2)
            steps.assign_add(1)
            weights.assign_sub(rate * tape.gradient(loss, weights))
            return loss

        return step.get_concrete_function(tf.TensorSpec([200, 3])), weights, steps, rate

    (function, weights, steps, rate), (eager, eager_weights, _, eager_rate) = model(), model()
    executable, x = hlow.compile(function), random.standard_normal((200, 3), np.float32)
    for value in (0.1, 0.2, 0.05):
        rate.assign(value), eager_rate.assign(value)
        np.testing.assert_allclose(executable(x), eager(tf.constant(x)), rtol=1e-5)
    np.testing.assert_allclose(weights, eager_weights, rtol=1e-5)
    assert steps.numpy() == 3


def test_a_keras_model():
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            layers.Conv2D(4, 3),
            layers.BatchNormalization(),
            layers.MaxPool2D(),
            layers.Flatten(),
            layers.Dense(3),
        ]
    )
    x = random.standard_normal((2, 8, 8, 1), np.float32)
    expected = model(x)
    function = tf.function(model).get_concrete_function(tf.TensorSpec(x.shape))
    np.testing.assert_allclose(hlow.compile(function)(x), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "spec", "message"),
    [
        (lambda x: x + "1", tf.TensorSpec([2], tf.string), "tensor of numbers"),
        (lambda x: tf.strings.as_string(x), tf.TensorSpec([2]), "AsString"),
        (lambda n: tf.zeros(n), tf.TensorSpec([1], tf.int32), "<tensorflow>"),
        (lambda x: x + 1, None, "get_concrete_function"),
    ],
)
def test_refusals(function, spec, message):
    traced = tf.function(function, autograph=False)
    with pytest.raises(hlow.HlowError, match=message):
        hlow.compile(traced if spec is None else traced.get_concrete_function(spec))


def test_dropout_draws_a_fresh_mask_on_each_call():
    function = tf.function(lambda x: tf.nn.dropout(x, 0.25)).get_concrete_function(tf.TensorSpec([4000]))
    drop, x = hlow.compile(function), np.full(4000, 3, np.float32)
    first, second = drop(x), drop(x)
    assert set(first.tolist()) == {0, 4}
    np.testing.assert_allclose(
        [np.mean(first == 0), np.mean(first + second == 0)], [1 / 4, 1 / 16], atol=0.04
    )


def positive(x):
    return tf.boolean_mask(x, x > 0)


def same_gradients(x):
    image, kernel = positive(x)[None, :, None], tf.reshape(x[:6], [3, 1, 2])
    with tf.GradientTape() as tape:
        tape.watch([image, kernel])
        loss = tf.nn.l2_loss(tf.nn.max_pool1d(tf.nn.conv1d(image, kernel, 2, "SAME"), 3, 2, "SAME"))
    return tape.gradient(loss, [image, kernel])


SIZED_BY_DATA = {
    "boolean_mask": lambda x: (positive(x), tf.reduce_mean(positive(x)), tf.sort(positive(x))[1:]),
    "where": lambda x: tf.where(tf.reshape(x, [3, 4]) > 0),
    "unique": lambda x: tf.unique(tf.cast(x, tf.int32)),
    "dynamic_partition": lambda x: tf.dynamic_partition(x, tf.cast(x > 0, tf.int32), 3),
    "slice_and_range": lambda x: (x[tf.size(positive(x)) :], tf.range(tf.size(positive(x)))),
    "reshape": lambda x: tf.reshape(tf.transpose(tf.stack([positive(x), -positive(x)])), [-1]),
    "cond": lambda x: tf.cond(x[0] > 0, lambda: positive(x), lambda: x * 2),
    "map_fn": lambda x: tf.map_fn(tf.exp, positive(x)),
    "gradients": same_gradients,
}


@pytest.mark.parametrize("name", SIZED_BY_DATA)
def test_sizes_that_the_data_sets(name):
    function = SIZED_BY_DATA[name]
    compiled = hlow.compile(tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([12])))
    x = np.float32([1, -2, 3, 0.5, -1, 3.25, 7, -4, 2, -0.25, 1.5, -3])
    for values in (x, -x, abs(x)):
        results, expected = tf.nest.flatten(compiled(values)), tf.nest.flatten(function(tf.constant(values)))
        assert len(results) == len(expected)
        for result, want in zip(results, expected):
            np.testing.assert_allclose(result, want, rtol=1e-5, strict=True)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_gradients_of_windows_along_a_size_that_varies(padding):
    def gradients(image, kernel):
        with tf.GradientTape() as tape:
            tape.watch([image, kernel])
            features = tf.nn.max_pool2d(tf.nn.conv2d(image, kernel, 2, padding), (1, 3), 2, padding)
            loss = tf.nn.l2_loss(features)
        return tape.gradient(loss, [image, kernel])

    specs = tf.TensorSpec([1, 2, None, 1]), tf.TensorSpec([2, 3, 1, 2])
    module = hlow.parse(tf.function(gradients, autograph=False).get_concrete_function(*specs))
    compiled = hlow.compile(module, "reference")
    for width in (11, 14):
        arrays = [random.standard_normal(dims, np.float32) for dims in ((1, 2, width, 1), (2, 3, 1, 2))]
        for result, want in zip(compiled(*arrays), gradients(*map(tf.constant, arrays))):
            np.testing.assert_allclose(result, want, atol=1e-4, strict=True)


MISREAD = {
    "StridedSlice": lambda y: y[-1],
    "OnesLike": tf.ones_like,
    "Roll": lambda y: tf.roll(y, 1, 0),
    "MatrixDiag": tf.linalg.diag,
}


@pytest.mark.parametrize("op", MISREAD)
def test_an_op_that_takes_the_bound_for_such_a_size_is_refused(op):
    function = tf.function(lambda x: MISREAD[op](positive(x)), autograph=False)
    with pytest.raises(hlow.HlowError, match=f"bridge gets {op}"):
        hlow.compile(function.get_concrete_function(tf.TensorSpec([12])))
