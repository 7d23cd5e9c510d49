"""Compare the default codec with NNCodec (ISO/IEC 15938-17) at equal accuracy, on the job `mlp`.

peers/bin/python -m benchmarks.compression.nncodec_peer [--results FILE]

Install it with `pip install --no-deps nncodec==2.1.3`: it declares numpy<2, but runs with numpy 2.

NNCodec codes differential updates in both directions, as its `NNClient` and `NNCFedAvg` do, with residuals,
temporal contexts and row skipping. The data, the initial weights, the batches and the trainer are fedge's.
Every configuration runs with one seed. In order of size, those within twice the permitted accuracy gap run
with all seeds, until one is within the gap in the mean.

Only NNCodec's bitstreams are counted, and its devices get the initial weights for free. fedge's bytes are
counted at the socket. The exit status is 1 if fedge misses the target.
"""

import argparse
import io
import sys
import tempfile
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from nncodec import nnc
from nncodec.framework.applications.utils import sparsification

from benchmarks.compression import traffic
from benchmarks.compression.traffic import TrafficResult, average_results
from benchmarks.compression.traffic_jobs import JOBS
from benchmarks.helpers.experiments import SEEDS, print_row
from benchmarks.helpers.results_file import ResultsFile
from broker_server.run.initialization import compile_job
from edge_client.trainers import make_trainer
from edge_client.training.loop import train_model
from fedge import evaluation
from fedge.job import Job
from fedge.seeds import derive_seed

JOB = JOBS["mlp"]
TARGET_FACTOR = 2


class Configuration(NamedTuple):
    """NNCodec's encoder settings."""

    qp: int  # The quantization step is about 2 ** (qp / 4).
    sparsity: float = 0  # The minimum fraction of zeros.
    row_threshold: float = 0  # Rows whose mean magnitude is below this fraction of the tensor's become zero.
    use_dq: bool = False  # Dependent (trellis-coded) quantization.
    bias_qp: int | None = None  # None means `qp`. NNCodec's default is -75.


CONFIGURATIONS = [
    Configuration(-18, sparsity=0.8, row_threshold=0.9),  # The authors' setting for a small language model.
    *(Configuration(qp) for qp in (-22, -26, -28, -30)),
    Configuration(-32, use_dq=True),
    Configuration(-32, sparsity=0.8, row_threshold=0.9),
    Configuration(-32, sparsity=0.94),
    Configuration(-34, sparsity=0.97),
]


class Sender:
    """One direction of one device's link, or the server's broadcast, with its residual and its contexts."""

    def __init__(self, layout, configuration, device_id):
        self.byte_count = 0
        self._layout = layout
        self._configuration = configuration
        self._residual = np.zeros(layout.size, np.float32)
        self._device_id = device_id
        self._contexts = {"parameters": {}, "put_node_depth": {}, "device_id": device_id, "parameter_id": {}}

    def transmit_update(self, update):
        """Encode `update` plus the residual, count the bytes, and return the decoded vector."""
        self._residual += update
        # Each bitstream contains the tensors' names, so they are as short as possible.
        tensors = {str(index): tensor for index, tensor in enumerate(self._layout.split(self._residual))}
        bitstream = self._encode_tensors(tensors)
        self.byte_count += len(bitstream)
        decoded = nnc.decompress(bitstream, approx_param_base=self._contexts, update_base_param=True)
        # A tensor of zeros is omitted from the bitstream.
        received = self._layout.join([decoded.get(name, np.zeros_like(tensors[name])) for name in tensors])
        self._residual -= received
        return received

    def _encode_tensors(self, tensors):
        """Make the calls of `nncodec.fl.encode`, whose module needs Flower and wandb, and writes files."""
        qp, sparsity, row_threshold, use_dq, bias_qp = self._configuration
        with redirect_stdout(io.StringIO()):
            if sparsity:
                tensors = sparsification.apply_unstruct_spars_v2(qp, tensors, sparsity, np.int32(2))
            if row_threshold:
                tensors = sparsification.apply_struct_spars_v2(tensors, row_threshold)
        return nnc.compress(
            tensors,
            bitstream_path=None,
            return_bitstream=True,
            qp=qp,
            nonweight_qp=qp if bias_qp is None else bias_qp,
            use_dq=use_dq,
            row_skipping=True,
            tca=True,
            compress_differences=True,
            approx_param_base=self._contexts,
            device_id=self._device_id,
        )


@cache
def load_inputs(seed):
    """Return the job, its plan, the initial weights, the devices' arrays and the test set for `seed`."""
    with tempfile.TemporaryDirectory() as directory:
        paths = JOB.write_data(Path(directory), seed)
        job = Job.load(JOB.path, JOB.list_overrides(seed, paths))
        initial_model = compile_job(job)
        return job, initial_model.plan, initial_model.weights, *JOB.read_arrays(paths)


def measure_nncodec(configuration, seed):
    """Run FedAvg with updates that NNCodec codes with `configuration`, and return a TrafficResult."""
    job, plan, weights, devices, test = load_inputs(seed)
    trainer = make_trainer(plan)
    server, *senders = (Sender(plan.layout, configuration, index) for index in range(len(devices) + 1))
    accuracies = []
    for round_number in range(1, job.rounds + 1):
        updates = []
        for (name, (x, y)), sender in zip(devices.items(), senders, strict=True):
            rng = np.random.default_rng(derive_seed(seed, round_number, name, "training"))
            trained_weights = train_model(trainer, weights, x, y, job.training, rng).weights
            updates.append(sender.transmit_update(trained_weights - weights))
        weights = weights + server.transmit_update(np.mean(updates, axis=0))  # The devices are equally large.
        if round_number > job.rounds - JOB.averaged_round_count:
            sums = evaluation.compute_metric_sums(plan, weights, *test)
            accuracies.append(evaluation.compute_metrics(plan, sums)["accuracy"])
    byte_counts = sum(sender.byte_count for sender in senders), server.byte_count * len(devices)
    float32_bytes = weights.nbytes * len(devices) * job.rounds
    return TrafficResult(100 * np.mean(accuracies), *byte_counts, *byte_counts, float32_bytes)


def print_result(codec, results):
    """Print the table row of the mean of `results`, which has one TrafficResult per seed."""
    mean = average_results(results)
    sizes = (f"{size / 1e6:.2f} MB" for size in (mean.bytes_up, mean.bytes_down))
    print_row(codec, len(results), f"{mean.accuracy_percent:.2f}%", *sizes, f"{mean.ratio:.1f}x")


def is_accurate_enough(results, references, max_gap=JOB.max_accuracy_gap):
    """Return whether `results` are at most `max_gap` points behind the `references` for the same seeds."""
    mean, reference_mean = average_results(results), average_results(references[: len(results)])
    return reference_mean.accuracy_percent - mean.accuracy_percent <= max_gap


def find_best_results(results_file, references):
    """Return the results, by seed, of the smallest configuration that is accurate enough, or None."""

    def measure_seeds(configuration, seeds):
        results = []
        for seed in seeds:
            run = partial(measure_nncodec, configuration, seed)
            results.append(
                TrafficResult(*results_file.get_or_measure(("nncodec", seed, *configuration), run))
            )
        print_result(f"NNCodec, {configuration}".replace("Configuration", ""), results)
        return results

    sweep = {configuration: measure_seeds(configuration, SEEDS[:1]) for configuration in CONFIGURATIONS}
    for configuration in sorted(sweep, key=lambda key: -sweep[key][0].ratio):
        if is_accurate_enough(sweep[configuration], references, 2 * JOB.max_accuracy_gap):
            results = measure_seeds(configuration, SEEDS)
            if is_accurate_enough(results, references):
                return results
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--results", type=Path, help="append float32's and NNCodec's runs to it, and reuse them"
    )
    results_file = ResultsFile(parser.parse_args().results)
    print_row("codec", "seeds", "accuracy", "up", "down", "fewer bytes than float32")
    print("|---" * 6 + "|")
    references = [traffic.get_float32_result(results_file, "mlp", seed) for seed in SEEDS]
    print_result("float32", references[:1])
    print_result("float32", references)
    peer_results = find_best_results(results_file, references)
    if not peer_results:
        raise SystemExit("No configuration is accurate enough. Add one with a lower qp to CONFIGURATIONS.")
    results = [traffic.measure_live(JOB, seed) for seed in SEEDS]
    print_result("fedge's default", results)
    factor = average_results(results).ratio / average_results(peer_results).ratio
    is_met = factor >= TARGET_FACTOR and is_accurate_enough(results, references)
    verdict = "pass" if is_met else "FAIL"
    print(f"\nNNCodec needs {factor:.2f} times fedge's bytes (target: {TARGET_FACTOR}): {verdict}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
