"""The models of the fine-tuning benchmark. Run as a module, this trains one of them in eager torch."""

import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from benchmarks.device import small_models

CLASS_COUNT = 10
LEARNING_RATE = 0.001
IMAGE = {"input_shape": [3, 224, 224]}
TOKENS = {"shape": ["length"], "type": "integer"}
TEXT = {"inputs": {"input_ids": TOKENS, "attention_mask": TOKENS}, "max_length": 48}


class Case(NamedTuple):
    """A model, its `[model]` settings, one device's workload, and the target speedups over torch."""

    build_model: Callable[[], nn.Module]
    settings: dict
    example_count: int
    batch_size: int
    later_target: float
    first_target: float | None = None


def build_frozen_resnet():
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=CLASS_COUNT)
    model.requires_grad_(False).eval()
    model.fc.requires_grad_(True)
    return model


def build_resnet_with_last_block():
    model = build_frozen_resnet()
    model.layer4[-1].requires_grad_(True).train()
    return model


def build_mobilenet():
    import torchvision

    return torchvision.models.mobilenet_v3_small(num_classes=CLASS_COUNT)


class WhisperClassifier(nn.Module):
    """A linear classifier on the mean output of whisper-tiny's frozen encoder."""

    def __init__(self):
        import transformers

        super().__init__()
        whisper = transformers.WhisperModel.from_pretrained("openai/whisper-tiny")
        self.encoder = whisper.encoder.requires_grad_(False).eval()
        self.head = nn.Linear(384, CLASS_COUNT)

    def forward(self, x):
        return self.head(self.encoder(x).last_hidden_state.mean(1))


def load_minilm():
    import transformers

    return transformers.AutoModelForSequenceClassification.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", num_labels=CLASS_COUNT
    )


def build_frozen_minilm():
    model = load_minilm()
    model.bert.requires_grad_(False).eval()
    return model


def build_minilm_with_lora():
    import peft

    return peft.get_peft_model(load_minilm(), peft.LoraConfig(task_type="SEQ_CLS")).train()


CASES = {
    "resnet": Case(build_frozen_resnet, IMAGE, 48, 16, 100, 1.3),
    "resnet-int8": Case(build_frozen_resnet, IMAGE | {"frozen_weights": "int8"}, 48, 16, 100, 1.3),
    "whisper": Case(WhisperClassifier, {"input_shape": [80, 3000]}, 8, 2, 100, 1.3),
    "minilm": Case(build_frozen_minilm, TEXT, 64, 16, 100, 1.3),
    "last-block": Case(build_resnet_with_last_block, IMAGE, 48, 16, 2),
    "mobilenet": Case(build_mobilenet, IMAGE, 48, 16, 1.5),
    "minilm-lora": Case(build_minilm_with_lora, TEXT, 64, 16, 1.5),
    "mcmahan": Case(small_models.build_mcmahan_cnn, {"input_shape": [1, 28, 28]}, 640, 32, 1.5),
    "depthwise": Case(small_models.build_depthwise_cnn, {"input_shape": [3, 32, 32]}, 640, 32, 1.5),
    "lstm": Case(small_models.CharacterLstm, {"input_shape": [80], "input_type": "integer"}, 640, 32, 1.5),
}


def make_examples(case):
    """Return random examples for `case`, under their names in an .npz file. Texts have 8 to 48 tokens."""
    rng = np.random.default_rng(0)
    labels = rng.integers(CLASS_COUNT, size=case.example_count)
    if "inputs" in case.settings:
        max_length = case.settings["max_length"]
        mask = np.arange(max_length) < rng.integers(8, max_length + 1, (case.example_count, 1))
        tokens = rng.integers(1000, 30000, mask.shape)
        return {"x_input_ids": tokens * mask, "x_attention_mask": mask.astype(np.int64), "y": labels}
    shape = (case.example_count, *case.settings["input_shape"])
    if "input_type" in case.settings:
        return {"x": rng.integers(65, size=shape), "y": rng.integers(65, size=shape)}
    return {"x": rng.random(shape, np.float32), "y": labels}


def time_eager_epoch(module, tensors, batch_size):
    """Return the processor seconds of one epoch. Texts are padded to the longest of their batch."""
    started_at = time.process_time()
    optimizer = torch.optim.SGD(
        [tensor for tensor in module.parameters() if tensor.requires_grad], LEARNING_RATE
    )
    for rows in torch.randperm(len(tensors["y"])).split(batch_size):
        optimizer.zero_grad()
        if "x" in tensors:
            logits = module(tensors["x"][rows])
        else:
            mask = tensors["x_attention_mask"][rows]
            length = mask.sum(1).max()
            logits = module(tensors["x_input_ids"][rows, :length], mask[:, :length]).logits
        nn.functional.cross_entropy(logits.flatten(0, -2), tensors["y"][rows].flatten()).backward()
        optimizer.step()
    return time.process_time() - started_at


def main():
    """Print the peak memory in MiB and the seconds of each epoch, for a case's name and an epoch count."""
    case = CASES[sys.argv[1]]
    torch.set_num_threads(1)
    module = case.build_model()
    tensors = {name: torch.from_numpy(array) for name, array in make_examples(case).items()}
    durations = [time_eager_epoch(module, tensors, case.batch_size) for _ in range(int(sys.argv[2]))]
    # Importing one of fedge's helpers for this would add to the peak.
    peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(peak_kib / 1024, *durations)


if __name__ == "__main__":
    main()
