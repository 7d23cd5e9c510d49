"""Compare examples/forecast with persistence, with each building alone and with pooled training.

python -m benchmarks.algorithms.forecasting CITYLEARN_DIRECTORY [--set KEY=VALUE]

Persistence and the second pooled model use only numpy and torch, as a check of the simulator's figures.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from broker_server import simulate
from fedge import plugins
from fedge.job import Job


def read_windows(path: Path, job: Job) -> tuple[np.ndarray, np.ndarray]:
    """Return the training and holdout windows of `path`, each followed by its horizon on the last axis."""
    table = np.genfromtxt(path, delimiter=",", names=True)
    columns = np.stack([table[name] for name in job.data.features])
    length = job.data.example_row_count
    starts = np.arange(0, len(table) - length + 1, job.data.stride)
    holdout_starts = starts[-round(job.evaluation.holdout * len(starts)) :]
    training_starts = starts[starts + length <= holdout_starts[0] + (job.data.window or 0)]
    windows = np.lib.stride_tricks.sliding_window_view(columns, length, axis=1).swapaxes(0, 1)
    return windows[training_starts], windows[holdout_starts]


def forecast_with_torch(job: Job, training: np.ndarray, holdout: np.ndarray) -> np.ndarray:
    """Train the job's model on `training`, and return its forecasts for `holdout`. Channel 0 is the load."""
    window = job.data.window
    mean, scale = training.mean((0, 2))[:, None], training.std((0, 2))[:, None]
    examples, holdout_examples = (torch.tensor((part - mean) / scale).float() for part in (training, holdout))
    torch.manual_seed(job.seed)
    model = plugins.load_object(job.model.source, job.base_directory)()
    optimizer = torch.optim.Adam(model.parameters(), job.training.learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, job.rounds)
    for _ in range(job.rounds):
        for rows in torch.randperm(len(examples)).split(job.training.batch_size):
            optimizer.zero_grad()
            (model(examples[rows, :, :window]) - examples[rows, 0, window:]).abs().mean().backward()
            optimizer.step()
        schedule.step()
    return np.asarray(model(holdout_examples[..., :window]).detach().numpy() * scale[0] + mean[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    args = parser.parse_args()
    job = Job.load(Path(__file__).parents[2] / "examples/forecast/job.toml", args.overrides)
    paths = sorted(args.directory.glob("Building_*.csv"), key=lambda path: path.stem)
    training, holdout = map(np.concatenate, zip(*(read_windows(path, job) for path in paths), strict=True))
    past, future = np.split(holdout[:, 0], [job.data.window or 0], axis=1)
    forecasts = {
        "pooled, in torch": forecast_with_torch(job, training, holdout),
        "the previous day": past[:, -24:],
        "the mean of the past seven days": past.reshape(-1, 7, 24).mean(1),
    }
    scores = simulate(job, data=args.directory, baselines=True).scores
    errors = {
        name: [metrics["mae"] for metrics in score["devices"].values()] for name, score in scores.items()
    }
    errors |= {
        name: np.abs(values - future).reshape(len(paths), -1).mean(1) for name, values in forecasts.items()
    }
    print("| Forecast | MAE | Federated / this | Buildings where federated is better |\n|---|---|---|---|")
    for name, values in errors.items():
        ratio = np.mean(errors["federated"]) / np.mean(values)
        print(
            f"| {name} | {np.mean(values):.3f} | {ratio:.3f} | {np.less(errors['federated'], values).sum()} |"
        )
    print("Targets: a ratio below 1.03 for pooled training, and below 1 for the others.")


if __name__ == "__main__":
    main()
