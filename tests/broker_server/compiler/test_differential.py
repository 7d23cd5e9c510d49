"""The quick part of the differential test. `python -m tests.helpers.differential START STOP` runs more."""

import pytest

from tests.helpers.differential import run_case
from tests.helpers.differential_models import REJECTED_LAYERS, SUPPORTED_LAYERS, DifferentialCase

LAYER_NAMES = list(SUPPORTED_LAYERS)


@pytest.mark.parametrize("seed", range(16))
def test_generated_case_matches_torch_or_is_rejected(seed):
    assert run_case(DifferentialCase(seed)) in ("matched", "rejected")


@pytest.mark.parametrize("start", range(0, len(LAYER_NAMES), 2))
def test_supported_layers_match_torch(start):
    case = DifferentialCase(start, LAYER_NAMES[start : start + 2], "three_classes", "trainable", False)
    assert run_case(case) == "matched"


@pytest.mark.parametrize("name", REJECTED_LAYERS)
def test_rejection_names_the_cause(name):
    assert run_case(DifferentialCase(0, [name], "three_classes", "trainable")) == "rejected"


@pytest.mark.parametrize("uses_module_trainer", [False, True])
def test_frozen_layers_stay_in_eval_mode(uses_module_trainer):
    case = DifferentialCase(0, ["batch_norm", "dropout"], "three_classes", "frozen_eval", uses_module_trainer)
    assert run_case(case) == "matched"


def test_trainable_layers_of_a_model_in_eval_mode_train():
    case = DifferentialCase(0, ["batch_norm", "dropout"], "three_classes", "trainable", False)
    case.is_returned_in_eval = True
    assert run_case(case) == "matched"


@pytest.mark.parametrize("task_name", ["squeezed", "saturated"])
def test_squeezed_and_saturated_outputs_match_torch(task_name):
    assert run_case(DifferentialCase(0, ["Tanh"], task_name, "trainable", False)) == "matched"
