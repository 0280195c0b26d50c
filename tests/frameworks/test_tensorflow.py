"""TensorFlow is too large for CI to install; `conftest.py` collects this file only where it is present."""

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
        (lambda x: x + 1, tf.TensorSpec([None]), "known shape"),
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
