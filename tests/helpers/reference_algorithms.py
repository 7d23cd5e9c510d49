"""Reference implementations of the algorithms, in float64, for least squares with full batches.

They follow the papers and import nothing from fedge. A data set is a pair (x, y), and the model is a matrix
w with x @ w.T ≈ y. Each `run_*` function takes the initial `w`, the devices' `datasets`, the local learning
rate of each round in `rates`, and the local `step_count`, and returns the final model.
"""

import math

import numpy as np


def compute_loss(w, x, y):
    """Return the mean squared error of `w` on `x` and `y`."""
    return np.mean((x @ w.T - y) ** 2)


def compute_gradient(w, x, y):
    """Return the gradient of `compute_loss` with respect to `w`."""
    return 2 * (x @ w.T - y).T @ x / y.size


def run_gradient_descent(w, dataset, rate, step_count, correction=lambda w: 0):
    """Take `step_count` steps from `w` on `dataset`, with `correction(w)` added to each gradient."""
    for _ in range(step_count):
        w = w - rate * (compute_gradient(w, *dataset) + correction(w))
    return w


def compute_size_fractions(datasets):
    """Return the fraction of all examples that each of `datasets` holds."""
    sizes = np.array([len(x) for x, _ in datasets])
    return sizes / sizes.sum()


def compute_weighted_mean(values, weights):
    """Return the mean of `values` along the first axis, weighted by `weights`."""
    return np.tensordot(weights, values, 1) / np.sum(weights)


def run_fedavg(w, datasets, rates, step_count, weights=None):
    """Run FedAvg with the device `weights`, which default to the sizes of `datasets`."""
    if weights is None:
        weights = compute_size_fractions(datasets)
    for rate in rates:
        local_models = [run_gradient_descent(w, dataset, rate, step_count) for dataset in datasets]
        w = compute_weighted_mean(local_models, weights)
    return w


def run_fedsgd(w, datasets, rates, step_count):
    """Run FedSGD, as one step on the pooled `datasets` in each round. `step_count` is ignored."""
    pooled_dataset = [np.concatenate(arrays) for arrays in zip(*datasets, strict=True)]
    for rate in rates:
        w = run_gradient_descent(w, pooled_dataset, rate, 1)
    return w


def run_fedprox(w, datasets, rates, step_count, mu):
    """Run FedProx with the proximal coefficient `mu`."""
    for rate in rates:
        local_models = [
            run_gradient_descent(w, dataset, rate, step_count, lambda local_w, w=w: mu * (local_w - w))
            for dataset in datasets
        ]
        w = compute_weighted_mean(local_models, compute_size_fractions(datasets))
    return w


def run_scaffold(w, datasets, rates, step_count, selections=None):
    """Run SCAFFOLD's algorithm 1 with option II. `selections` lists the device indices of each round."""
    server_control = np.zeros_like(w)
    device_controls = np.zeros((len(datasets), *w.shape))
    fractions = compute_size_fractions(datasets)
    selections = selections or [list(range(len(datasets)))] * len(rates)
    for rate, selected in zip(rates, selections, strict=True):
        local_models = []
        for index in selected:
            drift = server_control - device_controls[index]
            local_models.append(
                run_gradient_descent(w, datasets[index], rate, step_count, lambda _, drift=drift: drift)
            )
        device_controls[selected] += (w - np.array(local_models)) / (step_count * rate) - server_control
        w = compute_weighted_mean(local_models, fractions[selected])
        server_control = compute_weighted_mean(device_controls, fractions)
    return w


def run_fedavgm(w, datasets, rates, step_count, learning_rate, momentum):
    """Run FedAvgM with the server's `learning_rate` and `momentum`."""
    velocity = 0
    for rate in rates:
        velocity = momentum * velocity + run_fedavg(w, datasets, [rate], step_count) - w
        w = w + learning_rate * velocity
    return w


def run_fedadam(w, datasets, rates, step_count, learning_rate, momentum, beta2, tau, use_yogi=False):
    """Run FedAdam, or FedYogi if `use_yogi` is set."""
    first_moment = 0
    second_moment = tau**2
    for rate in rates:
        delta = run_fedavg(w, datasets, [rate], step_count) - w
        first_moment = momentum * first_moment + (1 - momentum) * delta
        if use_yogi:
            second_moment = second_moment - (1 - beta2) * delta**2 * np.sign(second_moment - delta**2)
        else:
            second_moment = beta2 * second_moment + (1 - beta2) * delta**2
        w = w + learning_rate * first_moment / (np.sqrt(second_moment) + tau)
    return w


def run_fedyogi(*arguments, **options):
    """Run FedYogi, with the arguments of `run_fedadam`."""
    return run_fedadam(*arguments, **options, use_yogi=True)


def run_qfedavg(w, datasets, rates, step_count, q):
    """Run q-FedAvg with the loss exponent `q`."""
    for rate in rates:
        numerator = denominator = 0
        for dataset in datasets:
            loss = compute_loss(w, *dataset)
            scaled_update = (w - run_gradient_descent(w, dataset, rate, step_count)) / rate
            numerator += loss**q * scaled_update
            denominator += q * loss ** (q - 1) * np.sum(scaled_update**2) + loss**q / rate
        w = w - numerator / denominator
    return w


def compute_cosine_rates(initial_rate, final_rate, round_count):
    """Return the learning rate of each of `round_count` rounds under a cosine schedule."""
    return [
        final_rate + (initial_rate - final_rate) * math.cos(math.pi / 2 * index / (round_count - 1)) ** 2
        for index in range(round_count)
    ]
