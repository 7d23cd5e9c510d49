"""Check an exported autoencoder's threshold against numpy, and measure it on real anomalies.

Four devices hold benign cases of the Wisconsin diagnostic breast cancer data, which scikit-learn includes.
The malignant cases, which no device has, are the anomalies.

python -m benchmarks.algorithms.anomaly_detection
"""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from torch import nn

from benchmarks.helpers.experiments import SEEDS, format_percent, print_row
from broker_server import simulate
from broker_server.run.initialization import read_run_model
from fedge import data

QUANTILE = 0.95
HOLDOUT = 0.4
TEST_COUNT = 77  # The benign cases that no device has.


def measure_detection(is_secure, seed):
    """Return the threshold's relative error, the false and true positive rates, and the AUC."""
    x, is_benign = load_breast_cancer(return_X_y=True)
    benign = np.random.default_rng(seed).permutation(x[is_benign == 1]).astype(np.float32)
    shards = np.array_split(benign[TEST_COUNT:], 4)
    job = {
        "rounds": 30,
        "seed": seed,
        "model": {"target": "input", "loss": "mse"},
        "data": {"standardize": True},
        "training": {"epochs": 3, "batch_size": 8},
        "evaluation": {"holdout": HOLDOUT, "anomaly_quantile": QUANTILE, "every": 10},
        "privacy": {"secure_aggregation": is_secure},
    }
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(30, 8), nn.Tanh(), nn.Linear(8, 30))
    with tempfile.TemporaryDirectory() as directory:
        simulate(job, model=module, data=[(shard, None) for shard in shards], out=directory)
        plan, weights, preprocessing, _ = read_run_model(Path(directory))
    session = onnxruntime.InferenceSession(plan.export_onnx(weights, preprocessing))

    holdouts = [data.split_holdout(data.Examples(shard, None, "shard"), HOLDOUT)[1].x for shard in shards]
    (holdout_scores,) = session.run(["score"], {"x": np.concatenate(holdouts)})
    threshold_error = abs(preprocessing.anomaly_threshold / np.quantile(holdout_scores, QUANTILE) - 1)
    test_x = np.concatenate([benign[:TEST_COUNT], x[is_benign == 0]], dtype=np.float32)
    scores, is_anomaly = session.run(["score", "is_anomaly"], {"x": test_x})
    auc = roc_auc_score(np.arange(len(test_x)) >= TEST_COUNT, scores)
    return threshold_error, is_anomaly[:TEST_COUNT].mean(), is_anomaly[TEST_COUNT:].mean(), auc


if __name__ == "__main__":
    print_row("", "largest threshold error", "benign flagged", "malignant flagged", "AUC")
    print_row("target", "at most 1%", f"about {1 - QUANTILE:.0%}", "", "")
    for is_secure in False, True:
        errors, *rates = zip(*(measure_detection(is_secure, seed) for seed in SEEDS), strict=True)
        title = "secure aggregation" if is_secure else "no privacy"
        print_row(title, f"{max(errors):.2%}", *map(format_percent, rates))
