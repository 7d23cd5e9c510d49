"""Measure the time and peak memory of compiling pretrained models, and compare their gradients with torch's.

python -m benchmarks.compiler.memory [--gradients] [MODEL ...]

Each measurement is a new process that runs `fedge compile`, first with an empty cache. The models are
downloaded from the Hugging Face hub, and need timm, transformers and peft.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TARGET_MIB = 2048
TEXT_INPUTS = (
    'inputs = {input_ids = {shape = ["length"], type = "integer"}, '
    'attention_mask = {shape = ["length"], type = "integer"}}'
)
IMAGE_INPUT = "input_shape = [3, 224, 224]"
AUDIO_INPUT = "input_shape = [480000]"
DEVICE_MODELS = "benchmarks.device.fine_tuning_models"
OTHER_MODELS = "benchmarks.compiler.pretrained_models"
# The source of each model, and the rest of its [model] table.
MODEL_TABLES = {
    "resnet": (f"{DEVICE_MODELS}:build_frozen_resnet", IMAGE_INPUT),
    "last-block": (f"{DEVICE_MODELS}:build_resnet_with_last_block", IMAGE_INPUT),
    "mobilenet": (f"{DEVICE_MODELS}:build_mobilenet", IMAGE_INPUT),
    "minilm-lora": (f"{DEVICE_MODELS}:build_minilm_with_lora", TEXT_INPUTS),
    "distilgpt2-lora": (f"{OTHER_MODELS}:build_distilgpt2_lora", f'{TEXT_INPUTS}\ntarget = "next_token"'),
    "whisper": (f"{OTHER_MODELS}:AudioClassifier", AUDIO_INPUT),
    "whisper-lora": (f"{OTHER_MODELS}:build_whisper_lora", AUDIO_INPUT),
}


def write_job(directory, name):
    """Write the job of the model `name` to `directory`, and return its path."""
    path = directory / f"{name}.toml"
    source, other_keys = MODEL_TABLES[name]
    path.write_text(f'[model]\nsource = "{source}"\n{other_keys}\n')
    return path


def measure_compilation(job_path, directory):
    """Run `fedge compile` on `job_path`. Return its processor seconds and its peak memory in MiB."""
    command = [sys.executable, "-m", "broker_server", "compile", job_path, "--out", directory / "model.plan"]
    environment = os.environ | {"FEDGE_COMPILE_CACHE": str(directory / "cache")}
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{job_path.stem} did not compile.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODEL_TABLES), metavar="MODEL")
    parser.add_argument("--gradients", action="store_true", help="compare gradients instead of measuring")
    args = parser.parse_args()
    for name in args.names:
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            job_path = write_job(directory, name)
            if args.gradients:
                from benchmarks.compiler.pretrained_models import compute_gradient_error

                print(f"{name}: relative error of the gradient {compute_gradient_error(job_path):.1e}")
                continue
            seconds, peak_mib = measure_compilation(job_path, directory)
            print(f"{name}: {seconds:.0f} s, {peak_mib:.0f} MiB (target: {TARGET_MIB} MiB)", flush=True)
            seconds, peak_mib = measure_compilation(job_path, directory)
            print(f"{name}, cached: {seconds:.0f} s, {peak_mib:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
