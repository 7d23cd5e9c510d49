"""For every pair of options, a job either learns or is rejected at load with the cause and the fix."""

import re
from itertools import combinations, product

import pytest
import torch

from broker_server import simulate
from fedge.algorithms import ALGORITHMS
from fedge.codecs import CODECS
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.job_spec import RULES
from tests.helpers.live_fleet import make_blobs
from tests.helpers.simulations import save_plan

DEVICE_LEVEL_PRIVACY = "privacy.unit=device privacy.epsilon=1000"
SECURE_AGGREGATION = "privacy.secure_aggregation=true"
# Each group lists mutually exclusive options, as space-separated overrides.
OPTION_GROUPS = [
    [f"algorithm.name={name}" for name in ALGORITHMS if name != "fedavg"],
    [
        *(f"aggregation.rule={rule} aggregation.f=1" for rule in RULES if rule != "mean"),
        *(f"aggregation.{setting} aggregation.f=1" for setting in ("clip=true", "mix=true")),
        "aggregation.max_share=0.2",
    ],
    [f"compression.codec={codec}" for codec in CODECS if codec != "auto"],  # "auto" is the default.
    [
        "round.mode=buffered round.devices=7",
        *(f"round.selection={strategy} round.devices=7" for strategy in ("uniform", "size")),
    ],
    [
        SECURE_AGGREGATION,
        "privacy.unit=example privacy.epsilon=100 privacy.clip=5",
        f"{SECURE_AGGREGATION} privacy.unit=example privacy.epsilon=100 privacy.clip=5",
        DEVICE_LEVEL_PRIVACY,
        f"{DEVICE_LEVEL_PRIVACY} privacy.noise=central",
        f"{DEVICE_LEVEL_PRIVACY} {SECURE_AGGREGATION}",
    ],
]
OPTION_PAIRS = [
    " ".join(pair) for first, second in combinations(OPTION_GROUPS, 2) for pair in product(first, second)
]


@pytest.fixture(scope="module")
def model_table(tmp_path_factory):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 10))
    return save_plan(tmp_path_factory.mktemp("model"), module, input_shape=(64,))


@pytest.mark.parametrize("pair", OPTION_PAIRS)
def test_option_pair_learns_or_is_rejected(pair, model_table):
    try:
        job = Job.load({"rounds": 5, "model": model_table}, pair.split())
    except FedgeError as error:
        assert re.search(r'[\w"]\. (Use|Remove|Set|Raise) ', str(error))
        return
    result = simulate(job, data=[make_blobs(seed, 40 + 4 * seed) for seed in range(8)])
    assert len(result.metrics) == 5
    assert result.spread()["accuracy"]["mean"] > 0.3  # Random guessing gives 0.1.
