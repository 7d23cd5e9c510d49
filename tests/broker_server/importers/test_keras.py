"""Tests of importing Keras models. benchmarks/compiler/importers.py compares more layers and losses."""

import numpy as np
import onnxruntime
import pytest

from broker_server import load_weights, simulate
from broker_server.run.initialization import compile_job
from fedge.errors import FedgeError
from fedge.job import Job
from tests.helpers.imported_models import (
    LEARNING_RATE,
    keras,
    measure_keras_step,
    sample_inputs,
    sample_labels,
    simulate_step,
)
from tests.helpers.simulations import run_export

layers = keras.layers


def build_model(*model_layers, loss=None, **options):
    model = keras.Sequential([keras.Input((4,)), *model_layers])
    if loss:
        model.compile(loss=loss, **options)
    return model


def test_step_with_statistics_penalties_and_frozen_layers_equals_train_on_batch():
    keras.utils.set_random_seed(0)
    model = build_model(
        layers.Dense(5, trainable=False, kernel_regularizer="l2"),
        layers.BatchNormalization(trainable=False),
        layers.Dense(5, kernel_regularizer=keras.regularizers.L1L2(0.1, 0.2), activity_regularizer="l2"),
        layers.BatchNormalization(momentum=0.8),
        layers.Dense(3, "softmax"),
    )
    loss = keras.losses.CategoricalCrossentropy(label_smoothing=0.1)
    assert measure_keras_step(model, sample_inputs((4,)), np.eye(3)[sample_labels(3)], loss) < 1e-5


def test_windows_are_transposed_and_one_seed_gives_one_result(tmp_path):
    (tmp_path / "model.py").write_text(
        "import keras\n"
        "def build():\n"
        "    model = keras.Sequential([keras.Input((2, 2)), keras.layers.Flatten(),\n"
        "        keras.layers.Dropout(0.5, seed=1), keras.layers.Dense(1, 'sigmoid')])\n"
        "    model.compile(loss='binary_crossentropy')\n"
        "    return model\n"
    )
    x = sample_inputs((2,))
    job = {"rounds": 1, "model": {"source": f"{tmp_path}/model.py:build"}, "data": {"window": 2}}
    first, second = (simulate(job, data=[(x, sample_labels(2))], out=tmp_path / "run") for _ in range(2))
    np.testing.assert_array_equal(first.model["dense_0.kernel"], second.model["dense_0.kernel"])

    source = keras.Sequential([keras.Input((2, 2)), layers.Flatten(), layers.Dense(1, "sigmoid")])
    source.save(tmp_path / "model.keras")
    run_export(tmp_path / "run", "--into", tmp_path / "model.keras")
    run_export(tmp_path / "run", "--out", tmp_path / "model.onnx")
    rows = x.reshape(-1, 2, 2)
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": rows.transpose(0, 2, 1)})
    for model in (
        load_weights(source, tmp_path / "run"),
        keras.saving.load_model(tmp_path / "model.trained.keras"),
    ):
        np.testing.assert_allclose(exported[0], model(rows).detach(), atol=1e-6)


def test_forecast_of_several_labels_is_compared_in_the_layout_of_keras():
    model = keras.Sequential([keras.Input((2, 2)), layers.Dense(2)])
    model.compile(loss="mse")
    rows = sample_inputs((2,))
    result = simulate_step(model, rows, rows, data={"window": 2, "horizon": 2})
    windows = rows.reshape(-1, 2, 2)
    model.compile(keras.optimizers.SGD(LEARNING_RATE), "mse")
    model.train_on_batch(windows[:-1], windows[1:])
    np.testing.assert_allclose(result.model["dense_0.kernel"], model.get_weights()[0], atol=1e-5)


class CustomStep(keras.Sequential):
    def train_step(self, data):
        return {}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: build_model(layers.Dense(3, kernel_constraint="max_norm", name="a")), '"a".* constraint'),
        (lambda: build_model(layers.Dense(3, dtype="mixed_float16")), "mixed_float16"),
        (lambda: build_model(layers.Dense(6), layers.Reshape((2, 3)), layers.Softmax(1)), "softmax"),
        (lambda: CustomStep([keras.Input((4,)), layers.Dense(3)]), "overrides train_step"),
        (
            lambda: build_model(layers.Dense(3), loss="mse", optimizer=keras.optimizers.SGD(clipnorm=1)),
            "clipnorm",
        ),
        (lambda: build_model(layers.Dense(3), loss="mse", loss_weights=[2.0]), "loss_weights"),
        (
            lambda: build_model(layers.Dense(3), loss="sparse_categorical_crossentropy"),
            "not end in a softmax",
        ),
        (
            lambda: build_model(
                layers.Dense(3), layers.Lambda(lambda x: x + keras.random.normal((3,), seed=7))
            ),
            "fixed seed 7",
        ),
    ],
)
def test_what_cannot_be_carried_over_is_rejected_by_name(build, message):
    with pytest.raises(FedgeError, match=message):
        compile_job(Job.load({}), build())
