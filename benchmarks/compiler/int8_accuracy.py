"""Compare a frozen ResNet-18 in int8 and in float32 on real images, which the compiler's check does not see.

python -m benchmarks.compiler.int8_accuracy

It trains a linear head on Fashion-MNIST, and compares the features of scikit-learn's two photos.
"""

import logging
import statistics
from pathlib import Path

import numpy as np
from sklearn.datasets import load_sample_images

from benchmarks.device.fine_tuning_models import build_frozen_resnet
from benchmarks.helpers import fashion_mnist
from broker_server.compiler import compile_model
from edge_client.local_training import LocalModel
from fedge import settings
from fedge.features.extractor import FeatureExtractor

IMAGE_SIZE = 112
EXAMPLE_COUNT = 1500  # For training, and again for testing.
TRAINING = settings.Training(epochs=20, learning_rate=0.003, optimizer="adam")
SEED_COUNT = 5


def normalize_images(pixels):
    """Return `pixels`, which have one or three channels from 0 to 1, with ImageNet's normalization."""
    mean, deviation = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    return (pixels - mean) / deviation


def load_photo_crops():
    """Return the crops of IMAGE_SIZE pixels that tile the sample photos."""
    photos = np.stack(load_sample_images().images).transpose(0, 3, 1, 2) / np.float32(255)
    windows = np.lib.stride_tricks.sliding_window_view(photos, (3, IMAGE_SIZE, IMAGE_SIZE), (1, 2, 3))
    return normalize_images(windows[:, :, ::IMAGE_SIZE, ::IMAGE_SIZE].reshape(-1, 3, IMAGE_SIZE, IMAGE_SIZE))


def load_fashion_examples():
    """Return the training and the test examples, enlarged to IMAGE_SIZE."""
    block = np.ones((IMAGE_SIZE // 28,) * 2, np.float32)
    return [
        (normalize_images(np.kron(x[:EXAMPLE_COUNT], block)), y[:EXAMPLE_COUNT])
        for x, y in fashion_mnist.load_dataset()
    ]


def compute_features(extractor, x):
    """Return the output of the frozen layers for each example of `x`."""
    return np.stack([extractor.compute_features(x, row) for row in range(len(x))])


def main():
    logging.basicConfig(format="%(message)s")
    logging.getLogger("broker_server.compiler").setLevel(logging.INFO)
    module = build_frozen_resnet()
    (x, y), (test_x, test_y) = load_fashion_examples()
    photo_features = []
    for dtype in ("float32", "int8"):
        model_settings = settings.Model(input_shape=x.shape[1:], frozen_weights=dtype)
        plan, weights = compile_model(model_settings, Path(), 0, module)
        extractor = FeatureExtractor(plan)
        photo_features.append(compute_features(extractor, load_photo_crops()))
        features, test_features = compute_features(extractor, x), compute_features(extractor, test_x)
        head = LocalModel(extractor.head_plan)
        accuracies = [
            head.evaluate(head.train(weights, features, y, TRAINING, seed), test_features, test_y)["accuracy"]
            for seed in range(SEED_COUNT)
        ]
        print(f"{dtype}: accuracy {statistics.mean(accuracies):.2%} ± {statistics.stdev(accuracies):.2%}")
    change = np.linalg.norm(photo_features[1] - photo_features[0]) / np.linalg.norm(photo_features[0])
    print(f"int8 changes the features of {len(photo_features[0])} crops of photos by {change:.1%}.")


if __name__ == "__main__":
    main()
