"""Tests of the commands, code, settings, API names and links in the documentation."""

import argparse
import ast
import importlib
import inspect
import os
import re
import shlex
import signal
import sys
import tomllib
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch

import broker_server.cli
import edge_client.cli
from broker_server import simulate
from broker_server.run.initialization import compile_job
from edge_client.privacy.policy import Policy
from fedge import codecs
from fedge.job import Job
from fedge.published import Published
from tests.helpers.simulations import save_plan

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
WAIT_FOR_SERVER = "until grep -q 'Devices connect' log-*; do sleep 0.1; done"


def find_code_blocks(language_pattern, pages=PAGES):
    """Return the fenced code blocks in `pages` whose language matches `language_pattern`."""
    return [
        code
        for page in pages
        for language, code in CODE_BLOCK_PATTERN.findall((ROOT / page).read_text())
        if re.fullmatch(language_pattern, language)
    ]


def get_code_block(page, substring):
    """Return the only code block in `page` that contains `substring`."""
    (code,) = (code for code in find_code_blocks(".*", [page]) if substring in code)
    return code


def find_commands():
    """Return every documented `fedge` and `fedge-client` command, without comments or shell syntax."""
    script = "".join(find_code_blocks("sh|")).replace("\\\n", " ")
    return sorted(set(re.findall(r"^[$ ]*(fedge(?:-client)? [^#&\n]*?) *(?:\$\{.*|[#&].*)?$", script, re.M)))


def find_api_entries():
    """Return (module name, entry) for each entry in the "Name" tables of docs/api.md."""
    entries = []
    page = (ROOT / "docs/api.md").read_text()
    for module_name, section in re.findall(r"^## `(.*?)`\n(.*?)(?=^## |\Z)", page, re.M | re.S):
        for table in re.findall(r"^\| Name \|.*\n((?:\|.*\n)+)", section, re.M):
            first_column = " ".join(row.split("|")[1] for row in table.splitlines())
            entries += [(module_name, entry) for entry in re.findall(r"`(.*?)`", first_column)]
    assert entries
    return entries


@pytest.mark.parametrize(("module_name", "entry"), find_api_entries())
def test_api_entry_is_importable_with_its_parameters(module_name, entry):
    *owner_names, name = entry.partition("(")[0].split(".")
    owner = importlib.import_module(module_name)
    for owner_name in owner_names:
        owner = getattr(owner, owner_name)
    if not hasattr(owner, name):
        assert name in owner.__annotations__  # A dataclass field without a default is no class attribute.
        return
    call = ast.parse(entry.replace(", ...)", ")"), mode="eval").body
    if isinstance(call, ast.Call):
        keywords = {item.arg or item.value.id for item in call.keywords}  # `**name` has no `arg`.
        documented_names = {argument.id for argument in call.args} | keywords
        assert documented_names <= inspect.signature(getattr(owner, name)).parameters.keys()


@pytest.mark.parametrize("command", find_commands())
def test_command_uses_only_existing_flags(command, monkeypatch):
    class ParsingFinished(BaseException):
        """Stops the command before it runs."""

    def parse_and_stop(parser):
        assert parser.parse_known_args()[1] == []
        raise ParsingFinished

    monkeypatch.setattr(sys, "argv", shlex.split(command))
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)  # Keep the test process's handlers.
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    main = edge_client.cli.main if sys.argv[0] == "fedge-client" else broker_server.cli.main
    with pytest.raises(ParsingFinished):
        main()


@pytest.mark.parametrize("text", find_code_blocks("toml"), ids=lambda text: repr(text[:30]))
def test_toml_example_loads(text):
    settings = tomllib.loads(text)
    config_class = Policy if settings.keys() <= set(Policy.__struct_fields__) else Job
    config_class.load(settings)


def test_every_config_key_is_documented():
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("job", "privacy"))
    tables = [Job, Policy, *(field.type for field in msgspec.structs.fields(Job))]
    keys = {key for table in tables for key in getattr(table, "__struct_fields__", ())}
    assert [key for key in keys if not re.search(rf"`\[?{key}\]?`", text)] == []


def get_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_source_paths_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in get_anchors(target)
    paths = re.findall(r"(?<![\w/])(?:benchmarks|tests|broker_server|edge_client|fedge)/[\w/]+\.pyi?", text)
    module_names = re.findall(r"python -m ((?:benchmarks|tests)\.[\w.]+)", text)
    paths += [name.replace(".", "/") + ".py" for name in module_names if "AREA" not in name]
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.fixture
def run_shell(fleet):
    """Return a function that runs a bash script in a directory created by `fedge init`.

    The job uses a precompiled plan, so that the commands do not import torch.
    """

    def run_script(script):
        script = re.sub(
            r"(fedge serve \S+)( --home \S+)?( --listen \S+)?", r"\1\2 --listen 127.0.0.1:0", script
        )
        return fleet.start_process("bash", "-ec", script, env=ENVIRONMENT).assert_exit_code()

    run_script("fedge init")
    torch.manual_seed(0)
    save_plan(fleet.directory, torch.nn.Linear(8, 3), input_shape=(8,))
    job_path = fleet.directory / "job.toml"
    job_path.write_text(job_path.read_text().replace("model.py:build", "model.plan"))
    return run_script


def read_metrics(path):
    """Return the decoded lines of the metrics.jsonl file at `path`."""
    return [msgspec.json.decode(line) for line in Path(path).read_text().splitlines()]


def test_readme_quick_start_runs(fleet):
    script = get_code_block("README.md", "fedge init").partition("\n")[2]  # Skip `pip install`.
    output = fleet.start_process("bash", "-ec", script + "wait", env=ENVIRONMENT).assert_exit_code()
    assert output.count("Finished 20 rounds") == 2
    assert (fleet.directory / "my-job/fedge-state/model.onnx").exists()


def test_tutorial_runs(run_shell, fleet, monkeypatch):
    def get_step(substring):
        return get_code_block("docs/tutorial.md", substring)

    monkeypatch.chdir(fleet.directory)
    exec(get_step("load_diabetes"), {})
    Path("model.py").write_text(get_step("class Progression"))
    Path("policy.toml").write_text(get_step("epsilon = 8"))
    Path("job.toml").write_text(get_step("[model]"))
    plan, weights, *_ = compile_job(Job.load("job.toml"))
    plan.save(Path("model.plan"), weights)
    job_text = get_step("[model]").replace("model.py:build", "model.plan")
    Path("job.toml").write_text(job_text)
    run_shell(get_step("--baselines"))
    Path("job.toml").write_text(job_text + get_step("[privacy]"))
    run_shell(f"""{get_step("fedge report")}
        {get_step("fedge serve").strip()} &
        {WAIT_FOR_SERVER}
        {get_step("fedge invite")}""")
    final_metrics = read_metrics("fleet/runs/diabetes/metrics.jsonl")[-1]
    assert final_metrics["loss"] < 5000
    assert final_metrics["epsilon"] <= 4
    namespace = {}
    exec(get_step("import onnxruntime"), namespace)
    assert 150 < namespace["progression"].item() < 300


def test_simulation_commands_run(run_shell):
    run_shell("cp -r data devices; cp test.npz all.npz")
    script = get_code_block("docs/simulation.md", "--data devices/")
    script += get_code_block("docs/robustness.md", "--attack ")
    assert run_shell(script.replace("\n", " --set rounds=2\n")).count("Finished 2 rounds") == 3


def test_aggregation_and_compression_examples_run():
    updates = np.random.default_rng(0).normal(size=(9, 500)).astype(np.float32)
    namespace = {
        "updates": updates,
        "weights": range(1, 10),
        "payload": codecs.encode(updates[0]),
        "Published": Published,
        "update": [updates[0]],
        "shapes": [(500,)],
        "model": updates[0],
        "trained": updates[1],
        "sizes": [500],
        "exact": [False],
    }
    for code in find_code_blocks("python", ["docs/aggregation.md", "docs/compression.md"]):
        exec(code, namespace)
    assert len(namespace["left_out"]) == 2
    assert namespace["summary"].codec == "entropy"


def test_simulation_algorithm_and_trainer_examples_run(tmp_path, capsys):
    x = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    y = (x[:, 0] > 0).astype(int)
    arrays = {"x1": x[:50], "y1": y[:50], "x2": x[50:], "y2": y[50:], "x": x, "y": y}
    exec(get_code_block("docs/simulation.md", "for rate in"), arrays | {"module": torch.nn.Linear(4, 2)})
    assert float(capsys.readouterr().out.split()[-2]) > 0.9

    (tmp_path / "damped.py").write_text(get_code_block("docs/algorithms.md", "class Damped"))
    (tmp_path / "trainer.py").write_text(get_code_block("docs/trainers.md", "class Linear"))
    job = {"rounds": 20, "model": {"loss": "mse"}, "algorithm": {"name": f"{tmp_path}/damped.py:Damped"}}
    trainer = f"{tmp_path}/trainer.py:make"
    result = simulate(job, model=torch.nn.Linear(4, 1), data=[(x, 2 * x[:, :1])], trainer=trainer)
    np.testing.assert_allclose(result.model["weight"], [[2, 0, 0, 0]], atol=0.01)


def test_device_example_runs(run_shell, fleet, monkeypatch):
    monkeypatch.chdir(fleet.directory)
    server = fleet.start_server()
    fleet.invite_devices("pi-1")
    code = get_code_block("docs/fleet.md", "import Device")
    code = code.replace("device.run()", "device.run(exit_when_done=True)")
    exec(code, dict(np.load("test.npz")) | {"in_use": lambda: False})
    assert "Finished 20 rounds" in server.assert_exit_code()
