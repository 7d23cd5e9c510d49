"""The jobs of the convergence suite. Never change a job to improve the score of a codec."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from benchmarks.compression import convergence_data as data
from fedge import plugins


class Model(NamedTuple):
    """A model factory with its arguments, and the settings that compile its module."""

    build: Callable
    arguments: tuple
    input_shape: tuple
    loss: str = "cross_entropy"
    input_type: str = "float"


@dataclass(frozen=True)
class ConvergenceJob:
    """A model, a data loader, and the settings of one simulated job."""

    model: Model
    load_data: Callable
    round_count: int
    settings: dict = field(default_factory=dict)  # These are tables of the job file.
    simulator_options: dict = field(default_factory=dict)
    needs_data_directory: bool = False

    @property
    def metric(self):
        return "loss" if self.model.loss == "mse" else "accuracy"

    def replace_tables(self, **tables):
        return replace(self, settings=self.settings | tables)


def build_mlp(*widths):
    """Build linear layers with ReLU between them. Two widths give a convex problem."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def build_batchnorm_mlp():
    return nn.Sequential(nn.Linear(20, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 5))


def build_image_cnn():
    layers = []
    for input_channels, output_channels in pairwise((1, 8, 16)):
        convolution = nn.Conv2d(input_channels, output_channels, 3, padding=1)
        layers += [convolution, nn.BatchNorm2d(output_channels), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, 10))


def build_keyword_cnn():
    """Build convolutions over time, with the 16 frequency bands as input channels."""
    layers = []
    for input_channels in (16, 32, 32):
        layers += [nn.Conv1d(input_channels, 32, 3, padding=1), nn.BatchNorm1d(32), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 10))


def build_example_model(example_name):
    return plugins.load_object("model.py:build", data.EXAMPLES_DIRECTORY / example_name)()


def define_training(learning_rate, **settings):
    """Return a [training] table with a cosine schedule."""
    return {"training": {"learning_rate": learning_rate, "schedule": "cosine", **settings}}


def define_synthetic_job(task, widths, device_count, row_count, round_count, settings=None, **data_options):
    model = Model(build_mlp, widths, widths[:1], "mse" if task == "regression" else "cross_entropy")
    load_data = partial(
        data.generate_data, task, widths[0], widths[-1], device_count, row_count, **data_options
    )
    return ConvergenceJob(model, load_data, round_count, settings or {})


define_regression_job = partial(define_synthetic_job, "regression")
define_softmax_job = partial(define_synthetic_job, "softmax")
define_deep_job = partial(define_synthetic_job, "nonlinear", (20, 64, 64, 5))
define_archive_job = partial(ConvergenceJob, needs_data_directory=True)

SGD = define_training(0.1)
ADAM = define_training(0.003, optimizer="adam")

# Local training nearly converges in each round, at the default constant learning rate.
REGRESSION = define_regression_job((20, 10), 4, 5000, 30)
SKEWED = define_softmax_job((30, 6), 4, 1000, 30, SGD, split="dirichlet:0.5")
FASHION_MLP = ConvergenceJob(
    Model(build_mlp, (196, 100, 10), (1, 14, 14)),
    partial(data.load_fashion, 10, 600, "dirichlet:0.5"),
    45,
    SGD,
)

JOBS = {
    "softmax-4x20000": define_softmax_job((30, 6), 4, 20_000, 30),
    "softmax-1x2000": define_softmax_job((30, 6), 1, 2000, 18, SGD),
    "softmax-50x100": define_softmax_job((30, 6), 50, 100, 24, define_training(0.5)),
    "softmax-wide": define_softmax_job((300, 20), 2, 5000, 18, SGD),
    "softmax-adam": define_softmax_job((30, 6), 2, 2000, 18, define_training(0.02, optimizer="adam")),
    "softmax-size-skew": define_softmax_job((30, 6), 4, 2000, 18, SGD, split="sizes:2"),
    "softmax-buffered": replace(
        define_softmax_job((30, 6), 12, 500, 36, SGD | {"round": {"mode": "buffered", "devices": 4}}),
        simulator_options={"speed_spread": 5},
    ),
    "regression-4x5000": REGRESSION,
    "regression-int8": REGRESSION.replace_tables(compression={"codec": "int8"}),
    "regression-int4": REGRESSION.replace_tables(compression={"codec": "int4"}),
    "regression-median": REGRESSION.replace_tables(aggregation={"rule": "median"}),
    "regression-secure": REGRESSION.replace_tables(privacy={"secure_aggregation": True}),
    "regression-1x2000": define_regression_job((20, 10), 1, 2000, 18),
    "regression-2x2000": define_regression_job((60, 20), 2, 2000, 24),
    "regression-wide": define_regression_job((400, 10), 4, 500, 45, define_training(0.2)),
    "regression-ill-conditioned": define_regression_job(
        (40, 10), 2, 2000, 30, define_training(0.5, momentum=0.9), condition_number=1000
    ),
    "regression-feature-skew": define_regression_job((20, 10), 4, 1000, 30, SGD, shift=1),
    # These are large enough for low-rank factors. The first diverges if its residuals are not limited.
    "regression-large-skew": define_regression_job(
        (200, 50), 4, 2000, 30, {"training": {"learning_rate": 1}}, shift=0.3
    ),
    "softmax-large-skew": define_softmax_job((200, 50), 4, 2000, 30, split="dirichlet:0.5"),
    "mlp-1x5000": define_deep_job(1, 5000, 18, SGD),
    "mlp-2x5000-adam": define_deep_job(2, 5000, 18, ADAM),
    "mlp-50x200": define_deep_job(50, 200, 45, define_training(0.3) | {"round": {"devices": 10}}),
    "algorithm-fedavg": SKEWED,
    "algorithm-fedsgd": SKEWED.replace_tables(algorithm={"name": "fedsgd"}, **define_training(2)),
    "algorithm-fedprox": SKEWED.replace_tables(algorithm={"name": "fedprox", "mu": 0.1}),
    "algorithm-scaffold": SKEWED.replace_tables(algorithm={"name": "scaffold"}),
    "algorithm-fedavgm": SKEWED.replace_tables(algorithm={"name": "fedavgm"}),
    "algorithm-fedadam": SKEWED.replace_tables(algorithm={"name": "fedadam", "learning_rate": 0.05}),
    "algorithm-fedyogi": SKEWED.replace_tables(algorithm={"name": "fedyogi", "learning_rate": 0.05}),
    "algorithm-qfedavg": define_softmax_job(
        (30, 6), 4, 200, 30, define_training(1, batch_size=100) | {"algorithm": {"name": "qfedavg"}}
    ),
    "algorithm-fedbn": ConvergenceJob(
        Model(build_batchnorm_mlp, (), (20,)),
        partial(data.generate_data, "nonlinear", 20, 5, 4, 5000, shift=0.5),
        18,
        SGD | {"algorithm": {"name": "fedbn"}, "evaluation": {"holdout": 0.5}},
    ),
    "digits": ConvergenceJob(
        Model(build_mlp, (64, 32, 10), (64,)), data.load_digits, 45, define_training(0.5)
    ),
    "fashion-mlp": ConvergenceJob(
        Model(build_mlp, (196, 100, 10), (1, 14, 14)),
        partial(data.load_fashion, 50, 400, "dirichlet:0.5"),
        60,
        define_training(0.2) | {"round": {"devices": 10}},
    ),
    "fashion-linear": replace(FASHION_MLP, model=Model(build_mlp, (196, 10), (1, 14, 14))),
    "fashion-short": replace(FASHION_MLP, round_count=12, settings={}),
    "fashion-fedadam": FASHION_MLP.replace_tables(algorithm={"name": "fedadam"}),
    "fashion-robust": FASHION_MLP.replace_tables(aggregation={"rule": "robust", "f": 2}),
    "fashion-median": FASHION_MLP.replace_tables(aggregation={"rule": "median"}),
    "fashion-batchnorm-cnn": ConvergenceJob(
        Model(build_image_cnn, (), (1, 14, 14)), partial(data.load_fashion, 4, 1500), 15, SGD
    ),
    "spoken-digits": define_archive_job(
        Model(build_keyword_cnn, (), (16, 24)),
        data.load_spoken_digits,
        36,
        define_training(0.1, momentum=0.9),
    ),
    "load-forecasting": define_archive_job(
        Model(build_mlp, (48, 64, 24), (48,), "mse"),
        data.load_building_loads,
        18,
        {"training": {"optimizer": "adam", "learning_rate": 0.003, "epochs": 2}},
    ),
    "activity": define_archive_job(
        Model(build_example_model, ("activity",), (6, 50)),
        data.load_activity,
        18,
        SGD | {"data": {"standardize": True}, "algorithm": {"name": "fedavgm"}},
    ),
    "shakespeare": define_archive_job(
        Model(build_example_model, ("shakespeare",), (40,), input_type="integer"),
        data.load_shakespeare,
        18,
        define_training(1, batch_size=16, momentum=0.9) | {"round": {"devices": 5}},
    ),
}
