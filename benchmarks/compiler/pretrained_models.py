"""Pretrained models for text and raw audio, and a comparison of a model's gradients with torch's."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.device.fine_tuning_models import CLASS_COUNT
from broker_server.run.initialization import compile_job
from edge_client.trainers import make_trainer
from fedge import plugins
from fedge.job import Job

TEXT_LENGTHS = (37, 8, 21)


def add_lora(model, **options):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=8, **options))


def build_distilgpt2_lora():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return add_lora(model, task_type="CAUSAL_LM", fan_in_fan_out=True)


class AudioClassifier(nn.Module):
    """Classifies 30 seconds of audio at 16 kHz, with Whisper's log-mel features and its frozen encoder."""

    def __init__(self):
        from transformers import WhisperFeatureExtractor, WhisperModel

        super().__init__()
        self.register_buffer("mel_filters", torch.tensor(WhisperFeatureExtractor().mel_filters.T).float())
        self.encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder.requires_grad_(False)
        self.head = nn.Linear(384, CLASS_COUNT)

    def forward(self, audio):
        spectrum = torch.stft(audio, 400, 160, window=torch.hann_window(400), return_complex=True)
        features = (self.mel_filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        features = torch.maximum(features, features.amax((1, 2), keepdim=True) - 8)
        return self.head(self.encoder((features + 4) / 4).last_hidden_state.mean(1))


def build_whisper_lora():
    model = AudioClassifier()
    model.encoder = add_lora(model.encoder, target_modules=["q_proj", "v_proj"])
    return model


def compute_gradient_error(job_path):
    """Return the relative L2 error of the plan's gradient against autograd's, without dropout."""
    job = Job.load(job_path)
    torch.manual_seed(0)
    module = plugins.load_object(job.model.source, job.base_directory)()
    for layer in module.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    for name, parameter in module.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.01)  # At its initial zeros, lora_A would have no gradient.
    plan, weights, *_ = compile_job(job, module)

    y = torch.randint(CLASS_COUNT, (len(TEXT_LENGTHS),))
    if plan.named_inputs:
        mask = (torch.arange(max(TEXT_LENGTHS)) < torch.tensor(TEXT_LENGTHS)[:, None]).long()
        inputs = {"input_ids": torch.randint(1000, 20000, mask.shape) * mask, "attention_mask": mask}
        labels = y if plan.has_labels else inputs["input_ids"].masked_fill(mask == 0, -100)
        expected_loss = module(**inputs, labels=labels).loss  # This is transformers' own loss.
        x = {name: tensor.numpy() for name, tensor in inputs.items()}
    else:
        x = torch.randn(len(y), *plan.input_shape).numpy()
        expected_loss = F.cross_entropy(module(torch.from_numpy(x)), y)
    parameters = [module.get_parameter(tensor.name) for tensor in plan.tensors if tensor.kind == "parameter"]
    expected = plan.layout.join(
        [gradient.numpy() for gradient in torch.autograd.grad(expected_loss, parameters)]
    )
    trainer = make_trainer(plan)
    trainer.weights[:] = weights
    trainer.backward(x, y.numpy() if plan.has_labels else None, 1.0, np.random.default_rng(0))
    return np.linalg.norm(trainer.gradient - expected) / np.linalg.norm(expected)
