"""Tests of loading user source by reference."""

import pytest

from fedge import plugins
from fedge.errors import FedgeError


def test_jobs_load_their_own_files_and_sibling_modules(tmp_path):
    for job_name in ("first", "second"):
        job_directory = tmp_path / job_name
        job_directory.mkdir()
        (job_directory / "job_layers.py").write_text(f"NAME = {job_name!r}")
        (job_directory / "model.py").write_text("import job_layers\ndef build(): return job_layers.NAME")
        assert plugins.load_object("model.py:build", job_directory)() == job_name
        assert plugins.load_object("job_layers:NAME", job_directory) == job_name


@pytest.mark.parametrize(
    ("source", "reference", "message"),
    [
        ("", "model.py", "should name a file and an object in it"),
        ("", "other.py:build", "There is no file .*other.py"),
        ("", "no_such_package.model:build", "No module named 'no_such_package'"),
        ("def make(): pass", "model.py:build", 'model.py has no "build". It defines: make.'),
        ("\ndef build(:", "model.py:build", "^model.py, line 2: "),
        ("import json\n\njson.loads('{')", "model.py:build", "^model.py, line 3: JSONDecodeError"),
        ("raise SystemExit(2)", "model.py:build", "^model.py, line 1: SystemExit"),
    ],
)
def test_load_error_states_the_cause_and_location(tmp_path, source, reference, message):
    (tmp_path / "model.py").write_text(source)
    with pytest.raises(FedgeError, match=message):
        plugins.load_object(reference, tmp_path)
