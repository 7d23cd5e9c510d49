"""With --trainer, a module that cannot be compiled trains as it does in a plain torch loop."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from broker_server.compiler import compile_model
from edge_client.trainers import make_trainer
from edge_client.training.loop import train_model
from fedge.settings import Model, Training
from tests.helpers.differential_models import WIDTH, FunctionLayer, count_in_attribute


def constrain_weight(self, x):
    self.linear.weight.data = torch.renorm(self.linear.weight.data, 2, 0, 0.2)
    return self.linear(x)


def skip_block_periodically(self, x):
    self.call_count += 1
    return self.linear(x if self.call_count % 2 else self.block(x))


def build_clipped_layer():
    module = FunctionLayer(count_in_attribute, call_count=0)
    module.linear.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return module


BUILDERS = {
    "max_norm": lambda: FunctionLayer(constrain_weight),
    "gradient_clipping": build_clipped_layer,
    "unused_block": lambda: FunctionLayer(constrain_weight, block=torch.nn.Linear(WIDTH, WIDTH)),
    "skipped_block": lambda: FunctionLayer(
        skip_block_periodically, call_count=0, block=torch.nn.Linear(WIDTH, WIDTH)
    ),
}


@pytest.mark.parametrize("optimizer_name", ["sgd", "adam"])
@pytest.mark.parametrize("name", BUILDERS)
def test_uncompiled_module_trains_as_in_torch(name, optimizer_name):
    torch.manual_seed(0)
    plan, weights = compile_model(Model(input_shape=(WIDTH,), compile=False), Path(), 0, BUILDERS[name]())
    x = torch.randn(16, WIDTH)
    y = torch.arange(16) % WIDTH
    module = BUILDERS[name]()
    module.load_state_dict(
        {key: torch.from_numpy(value) for key, value in plan.build_state_dict(weights).items()}
    )
    if optimizer_name == "adam":
        momentum = 0.0
        optimizer = torch.optim.Adam(module.parameters(), 0.05, weight_decay=0.1)
    else:
        momentum = 0.9
        optimizer = torch.optim.SGD(module.parameters(), 0.05, momentum, weight_decay=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        F.cross_entropy(module(x), y).backward()
        optimizer.step()
    training = Training(5, 0, 0.05, momentum, 0.1, optimizer_name)
    trainer = make_trainer(plan, BUILDERS[name]())
    result = train_model(trainer, weights, x.numpy(), y.numpy(), training, np.random.default_rng(0))
    for key, actual in plan.build_state_dict(result.weights).items():
        np.testing.assert_allclose(actual, module.state_dict()[key], atol=2e-5, err_msg=key)
