"""Evaluates known predictions as a fleet would: on uneven shards, whose sums are then added."""

import functools
from pathlib import Path

import numpy as np
import torch

from broker_server.compiler import compile_model
from fedge import evaluation, settings
from fedge.job import Job
from fedge.metrics.selection import add_metrics
from fedge.model.plan import Plan
from fedge.privacy.secure_aggregation import encoding


class Passthrough(torch.nn.Module):
    """Returns its input, so that a test chooses the predictions."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * self.scale


@functools.cache
def compile_passthrough(input_shape, loss="cross_entropy", masks_labels=False, **model_settings):
    """Return the plan and the weights of a `Passthrough`."""
    model = settings.Model(input_shape=input_shape, loss=loss, **model_settings)
    job = Job(data=settings.Data(mask_labels=masks_labels))
    return compile_model(model, Path(), 0, Passthrough(), job=job)


def add_named_metrics(plan, *names, **evaluation_settings):
    """Return `plan` with the metrics `names`, after a serialization round trip."""
    plan = add_metrics(plan, settings.Evaluation(metrics=names, **evaluation_settings))
    return Plan.from_bytes(plan.to_bytes())


def evaluate_fleet(plan, weights, x, y, preprocessing=None):
    """Return the metrics of five devices that share `x` and `y`, which a secure sum must reproduce."""
    shards = np.split(np.arange(len(x)), [0, 1, len(x) // 7, len(x) // 2])
    device_sums = [
        evaluation.compute_metric_sums(plan, weights, x[rows], y if y is None else y[rows], 1, preprocessing)
        for rows in shards
    ]
    assert all(evaluation.are_sums_plausible(plan, sums) for sums in device_sums)
    header = encoding.REAL_FORMAT.encode(encoding.SumTotals())
    words = sum(np.frombuffer(encoding.encode_words("evaluate", sums), np.uint64) for sums in device_sums)
    _, secure_sums = encoding.decode_words("evaluate", len(device_sums[0]), np.concatenate([header, words]))
    plain_sums = sum(device_sums)
    assert np.array_equal(*(sums[evaluation.HISTOGRAM_OFFSET :] for sums in (secure_sums, plain_sums)))
    return evaluation.compute_all_metrics(plan, plain_sums)
