"""The private torch APIs that the compiler needs exist, and only `torch_internals` uses them.

This file does not import the compiler, so it still names each missing API when that import fails.
"""

import ast
import pkgutil
import re
from pathlib import Path

import pytest
import torch

COMPILER_DIRECTORY = Path(__file__).parents[3] / "broker_server" / "compiler"
INTERNALS_PATH = COMPILER_DIRECTORY / "torch_internals.py"
PRIVATE_APIS = [
    "torch:_weight_norm",
    "torch:Tensor._post_accumulate_grad_hooks",
    "torch:Tensor._version",
    "torch:ops.aten.add_.Tensor._schema.arguments",
    "torch:ops.aten.add_.Tensor._schema.is_mutable",
    "torch:ops.aten.add_.Tensor.decompose",
    "torch._C:_current_graph_task_id",
    "torch._decomp:decomposition_table",
    "torch.autograd.grad_mode:_force_original_view_tracking",
    "torch.distributions:Distribution._validate_args",
    "torch.multiprocessing.reductions:StorageWeakRef",
    "torch.nn.modules.batchnorm:_NormBase",
    "torch.nn.modules.conv:_ConvNd",
    "torch.utils._python_dispatch:TorchDispatchMode._should_skip_dynamo",
    "torch.utils._pytree:tree_map_only",
]


def list_private_names(path):
    """Return the private names that the file at `path` imports, or reads from objects other than `self`."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            names.add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            names.update(node.module.split("."))
        elif isinstance(node, ast.alias):
            names.update(node.name.split("."))
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


@pytest.mark.parametrize("api", PRIVATE_APIS)
def test_private_api_exists(api):
    try:
        pkgutil.resolve_name(api)
    except (ImportError, AttributeError):
        pytest.fail(f"torch {torch.__version__} has no {api}. Update {INTERNALS_PATH.name}.")


def test_every_private_api_in_use_is_listed():
    listed_names = {name for api in PRIVATE_APIS for name in re.split("[.:]", api)}
    assert list_private_names(INTERNALS_PATH) - listed_names == set()


def test_other_compiler_modules_use_no_private_api():
    paths = set(COMPILER_DIRECTORY.rglob("*.py")) - {INTERNALS_PATH}
    assert {(path.name, name) for path in paths for name in list_private_names(path)} == set()
