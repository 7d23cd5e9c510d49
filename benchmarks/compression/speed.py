"""Compare encoding time with Flower's quantizer, and time the server's work per payload and model version.

OMP_NUM_THREADS=1 PEERS/bin/python -m benchmarks.compression.speed

PEERS is a virtual environment with flwr.
"""

import os
from functools import partial

import numpy as np

from benchmarks.aggregation.speed import configure_benchmark, measure_best_seconds
from fedge import aggregate, codecs
from fedge.published import Published, combine

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

from flwr.common.secure_aggregation.quantization import quantize

MLP_SHAPES = [(200, 784), (200,), (200, 200), (200,), (10, 200), (10,)]
TARGET_SPEEDUPS = {"int8": 15, "entropy": 3}  # These are relative to Flower's quantizer.


def measure_milliseconds(function, *arguments):
    """Return the shortest time of repeated calls of `function(*arguments)`."""
    return measure_best_seconds(partial(function, *arguments)) * 1e3


def benchmark_encoding(rng):
    """Print each codec's encoding time and its speedup over Flower, for several update sizes."""
    for size in (10_000, 50_000, 1_000_000, 5_000_000):
        update = [rng.standard_normal(size, dtype=np.float32)]
        flower_ms = measure_milliseconds(quantize, update, 8.0, 255)
        for codec, target_speedup in TARGET_SPEEDUPS.items():
            fedge_ms = measure_milliseconds(codecs.encode, update, codec)
            speedup = flower_ms / fedge_ms
            suffix = " MISS" if speedup < target_speedup else ""
            print(f"encode {size:9,} {codec:8} {fedge_ms:7.3f} ms, {speedup:5.1f}x Flower{suffix}")


def benchmark_payloads(rng):
    """Print each codec's compression ratio, and the time to inspect and to aggregate one payload."""
    update = [rng.laplace(size=shape).astype(np.float32) for shape in MLP_SHAPES]
    for codec in codecs.CODECS:
        payload = codecs.encode(update, codec, 0)
        ratio = sum(tensor.nbytes for tensor in update) / len(payload)
        inspect_ms = measure_milliseconds(codecs.inspect, payload, MLP_SHAPES)
        add_ms = measure_milliseconds(aggregate.StreamingMean().add, payload)
        print(f"MLP {codec:8} {ratio:5.1f}x smaller, inspect {inspect_ms:.3f} ms, aggregate {add_ms:.3f} ms")


def benchmark_model_versions(rng):
    """Print the compression ratio of a model delta, and the time of each operation on a published model."""
    sizes = [int(np.prod(shape)) for shape in MLP_SHAPES]
    weights = rng.uniform(-0.03, 0.03, sum(sizes)).astype(np.float32)
    latest = Published.first(weights, sizes, [False] * len(sizes))
    deltas = []
    for _ in range(10):
        weights = weights + rng.laplace(0, 1e-3, weights.size).astype(np.float32)
        previous = latest
        latest, delta = previous.toward(weights)
        deltas.append(delta)
    print(f"MLP delta {weights.nbytes / len(delta):.1f}x smaller")
    operations = {
        "toward": partial(previous.toward, weights),
        "apply": partial(previous.apply, delta),
        "snapshot": latest.snapshot,
        "combine ten": partial(combine, deltas, sizes),
    }
    for name, operation in operations.items():
        print(f"MLP {name:12} {measure_milliseconds(operation):.2f} ms")


def main():
    configure_benchmark()
    for run_benchmark in (benchmark_encoding, benchmark_payloads, benchmark_model_versions):
        run_benchmark(np.random.default_rng(0))


if __name__ == "__main__":
    main()
