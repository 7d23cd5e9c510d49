"""The model of the review classification example."""

from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForSequenceClassification


def build() -> nn.Module:
    """Return a frozen, pretrained MiniLM with LoRA adapters and a new head for two classes."""
    model = AutoModelForSequenceClassification.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", num_labels=2
    )
    adapters = LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=32, target_modules=["query", "value"])
    return get_peft_model(model, adapters)
