"""Describes a module's peft adapter, so that `fedge export` can write it without torch or peft."""

import json
import sys
from pathlib import Path
from typing import Any

from torch import nn

from fedge.model.plan_spec import Adapter


def describe_adapter(module: nn.Module) -> Adapter | None:
    """Return the description of the only peft adapter in `module`, or None if there is none to export."""
    peft = sys.modules.get("peft")  # A module that has an adapter has imported it.
    peft_models: list[Any] = [
        layer for layer in module.modules() if peft and isinstance(layer, peft.PeftModel)
    ]
    if not peft or len(peft_models) != 1:
        return None
    peft_model = peft_models[0]
    if len(peft_model.peft_config) != 1:
        return None
    ((adapter_name, config),) = peft_model.peft_config.items()
    tensors = peft.get_peft_model_state_dict(
        peft_model, peft_model.state_dict(keep_vars=True), adapter_name, save_embedding_layers=False
    )
    names_by_id = {id(tensor): name for name, tensor in module.state_dict(keep_vars=True).items()}
    if any(id(tensor) not in names_by_id for tensor in tensors.values()):
        return None  # Prompt learning saves a tensor that is computed from the weights.
    fields = config.to_dict() | {"inference_mode": True}
    if Path(fields.get("base_model_name_or_path") or "").is_dir():
        fields["base_model_name_or_path"] = None  # Devices must not see the server's directories.
    return Adapter(
        json.dumps(fields, indent=2, sort_keys=True, default=sorted),
        {key: names_by_id[id(tensor)] for key, tensor in tensors.items()},
    )
