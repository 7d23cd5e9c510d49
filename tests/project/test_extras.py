"""Tests of an installation without optional dependencies."""

import subprocess
import sys

import pytest

from broker_server import cli

OPTIONAL_MODULES = (
    "amqtt chartkick cryptography distributed jinja2 prometheus_client rich safetensors sklearn"
)
OPTIONAL_MODULES += " starlette torch uvicorn PIL huggingface_hub soundfile soxr tokenizers"


def run_without_extras(code, *arguments, directory=None):
    """Run `code` with `arguments` in a subprocess in which the optional modules cannot be imported."""
    block_imports = f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL_MODULES.split()}))\n"
    command = [sys.executable, "-c", block_imports + code, *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def test_device_modules_import_without_extras():
    code = """
import importlib, pkgutil, edge_client
for module in pkgutil.walk_packages(edge_client.__path__, "edge_client."):
    if module.name not in ("edge_client.__main__", "edge_client.trainers.torch_module"):  # It needs torch.
        importlib.import_module(module.name)
"""
    result = run_without_extras(code)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("command", ["bench", "demo", "serve"])
def test_command_error_names_missing_extra(command, tmp_path):
    result = run_without_extras(
        "from broker_server.cli import main; sys.exit(main())", command, directory=tmp_path
    )
    assert result.returncode == 2 and f"[{cli._COMMANDS[command][1]}] extra" in result.stderr, result.stderr


@pytest.mark.parametrize(("file_name", "arguments"), [("a.jpg", ""), ("a.wav", "sample_rate=8000")])
def test_device_without_media_extra_reports_its_reason(file_name, arguments, tmp_path):
    (tmp_path / file_name).touch()
    code = f"""
from edge_client.failures import get_reason_code
from fedge.data import Source
from fedge.settings import Data
try:
    Source(".", Data({arguments})).read()
except Exception as error:
    print(get_reason_code(error, None).value, error)
"""
    result = run_without_extras(code, directory=tmp_path)
    assert result.stdout.startswith("media_extra_missing") and "[media] extra" in result.stdout, result.stderr
