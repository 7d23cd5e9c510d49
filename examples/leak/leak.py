"""Shows what an update and a model reveal, with and without noise: python leak.py [IMAGE_PATH]"""

import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn

from broker_server.compiler import compile_model
from edge_client.local_training import LocalModel, add_local_noise
from fedge.settings import Model, Training

EPSILON = 3.0
DELTA = 1e-5
MEMBER_COUNT = 100

torch.manual_seed(0)
module = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
plan, initial_weights = compile_model(Model(input_shape=(64,)), Path(), 0, module)
model = LocalModel(plan)
digits = load_digits()
order = np.random.default_rng(0).permutation(len(digits.data))
x = digits.data[order] / 16
y = digits.target[order]


def reconstruct_image(update):
    """Recover the image behind `update`: each row of the first layer is the image times that row's bias."""
    tensors = model.split_weights(update)
    biases = tensors["0.bias"]
    return biases @ tensors["0.weight"] / (biases @ biases)


def run_reconstruction_attack():
    """Return one image of each digit, and its reconstructions from an update that was trained on it alone."""
    indices = np.unique(y, return_index=True)[1]
    updates = [model.train(initial_weights, x[[i]], y[[i]], Training()) - initial_weights for i in indices]
    noised_updates = [add_local_noise(update, EPSILON, DELTA) for update in updates]
    return {
        "on the device": x[indices],
        "plain update": np.array([reconstruct_image(update) for update in updates]),
        "local noise": np.array([reconstruct_image(update) for update in noised_updates]),
    }


def run_membership_attack():
    """Return each model's attack AUC and test accuracy. A low loss predicts a member (Yeom et al., 2018)."""
    members = x[:MEMBER_COUNT], y[:MEMBER_COUNT]
    overfitted = model.train(initial_weights, *members, Training(epochs=300, momentum=0.9))
    dp_sgd_settings = Training(epochs=40, batch_size=0, learning_rate=0.5)
    weights_by_protection = {
        "plain": overfitted,
        "local noise": initial_weights + add_local_noise(overfitted - initial_weights, EPSILON, DELTA),
        "DP-SGD": model.train_with_dp_sgd(initial_weights, *members, dp_sgd_settings, EPSILON, DELTA),
    }
    results = {}
    for protection, weights in weights_by_protection.items():
        losses = np.array([model.evaluate(weights, x[[i]], y[[i]])["loss"] for i in range(len(x))])
        auc = roc_auc_score(np.arange(len(x)) < MEMBER_COUNT, -losses)
        results[protection] = auc, model.evaluate(weights, x[MEMBER_COUNT:], y[MEMBER_COUNT:])["accuracy"]
    return results


def plot_images(images_by_label, path):
    """Save a figure to `path` with one row of images for each entry of `images_by_label`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3), layout="constrained")
    for row_axes, (label, images) in zip(figure.subplots(3, 10), images_by_label.items(), strict=True):
        for axes, image in zip(row_axes, images, strict=True):
            axes.imshow(image.reshape(8, 8), cmap="gray_r")
            axes.set(xticks=[], yticks=[])
        row_axes[0].set_ylabel(label, rotation=0, ha="right", va="center")
    figure.savefig(path)


if __name__ == "__main__":
    image_path = sys.argv[1] if len(sys.argv) > 1 else "leak.png"
    plot_images(run_reconstruction_attack(), image_path)
    print(f"The recovered images are in {image_path}. Noise is for ε = {EPSILON:g} and δ = {DELTA:g}.\n")
    print("model        membership AUC  accuracy")
    for name, (auc, accuracy) in run_membership_attack().items():
        print(f"{name:12} {auc:14.2f} {accuracy:9.0%}")
