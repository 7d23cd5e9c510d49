"""The Flower app that deployed.py runs: FedAvg on the devices, and evaluation on the server."""

import json
import time
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from model import build

client = ClientApp()
server = ServerApp()
torch.set_num_threads(1)


def load_dataset(path):
    """Return the tensors x and y of the .npz file at `path`."""
    with np.load(path) as arrays:
        return torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])


@client.train()
def train_model(message, context):
    """Train the weights in `message` on this device's data, and return the reply."""
    model = build()
    settings = context.run_config
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    x, y = load_dataset(context.node_config["data"])
    optimizer = torch.optim.SGD(model.parameters(), settings["learning_rate"])
    for _ in range(settings["epochs"]):
        for batch_indices in torch.randperm(len(x)).split(settings["batch_size"]):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[batch_indices]), y[batch_indices]).backward()
            optimizer.step()
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(x)})}
    return Message(RecordDict(content), reply_to=message)


@server.main()
def run_server(grid, context):
    """Run FedAvg, and write each round's end time and accuracy to rounds.json."""
    model = build()
    settings = context.run_config
    directory = Path(settings["directory"])
    device_count = settings["devices"]
    x, y = load_dataset(directory / "test.npz")
    records = []

    def evaluate_model(_, arrays):
        model.load_state_dict(arrays.to_torch_state_dict())
        with torch.no_grad():
            accuracy = (model(x).argmax(1) == y).float().mean().item()
        records.append({"time": time.monotonic(), "accuracy": accuracy})

    def count_replies(replies, _):
        assert len(replies) == device_count, "a device failed"
        return MetricRecord({"devices": len(replies)})

    strategy = FedAvg(
        fraction_evaluate=0,
        min_train_nodes=device_count,
        min_available_nodes=device_count,
        train_metrics_aggr_fn=count_replies,
    )
    result = strategy.start(
        grid, ArrayRecord(model.state_dict()), settings["rounds"], evaluate_fn=evaluate_model
    )
    assert len(result.train_metrics_clientapp) == settings["rounds"], "a round had no updates"
    # The first record is the evaluation of the initial model.
    (directory / "rounds.json").write_text(json.dumps(records[1:]))
