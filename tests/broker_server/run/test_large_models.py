"""The paths that keep a large model out of the server's memory, exercised with small models."""

import pickle
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial

import msgspec
import numpy as np
import pytest

from broker_server.common.database import Database
from broker_server.jobs.child_process import call_in_child_process
from broker_server.run import state_store
from broker_server.run.state_store import RESIDUAL_KEY, RunStateStore, ServerState
from broker_server.stage import model_history
from broker_server.stage.model_history import ModelHistory
from fedge.job import Job
from fedge.model.onnx_export import Preprocessing
from fedge.model.plan import Plan
from fedge.published import Published
from fedge.storage import pack_arrays
from tests.helpers.live_fleet import DIGITS_PLAN
from tests.helpers.simulations import compute_max_difference, simulate_digits


def test_state_in_parts_round_trips_when_it_shrinks(tmp_path, monkeypatch):
    monkeypatch.setattr(state_store, "MAX_VALUE_BYTES", 400)
    model, residual = np.random.default_rng(0).standard_normal((2, 1200), np.float32)
    history = ModelHistory(Published.first(model, [1200], [False]), [1200])
    for algorithm_state in {RESIDUAL_KEY: residual, "m": model}, {"m": model[:3]}:
        store = RunStateStore(Database(tmp_path / "state.sqlite"), lambda _: None)
        with store.transaction():
            store.write_server_state(ServerState(model[:700], model[700:], dict(algorithm_state)), history)
        store = RunStateStore(Database(tmp_path / "state.sqlite"), lambda _: None)  # This verifies it.
        state = store.read_server_state(700)
        np.testing.assert_array_equal(state.get_published_vector(), model)
        np.testing.assert_equal(state.read_residual(), algorithm_state.pop(RESIDUAL_KEY, None))
        np.testing.assert_equal(state.algorithm_state, algorithm_state)
        assert store.read_model_history((1200,)).digest == history.digest


def test_planner_state_is_read_alone_and_from_format_version_4():
    model = np.ones(8, np.float32)
    history = ModelHistory(Published.first(model, [8], [False]), [8])
    state = ServerState(model, model[:0], {"@clip": np.arange(3), "m": model})
    with closing(Database(None)) as database:
        store = RunStateStore(database, lambda _: None)
        write_version_3_state(store, state, history)
        assert store.read_planner_state()["@clip"].tolist() == [0, 1, 2]
        store.write_server_state(store.read_server_state(8), history)
        np.testing.assert_equal(store.read_planner_state(), {"@clip": np.arange(3)})
        np.testing.assert_equal(store.read_server_state(8).algorithm_state, state.algorithm_state)


def test_close_waits_for_a_read_on_the_finalization_thread():
    database = Database(None)
    store = RunStateStore(database, lambda _: None)
    with store.transaction():
        store.write_best_model(np.ones(3, np.float32))
    execute = database.execute

    with ThreadPoolExecutor(1) as executor:

        def close_during_query(*arguments):
            database.execute = execute
            assert not wait([executor.submit(database.close)], timeout=0.1).done
            return execute(*arguments)

        database.execute = close_during_query
        assert store.read_best_model().tolist() == [1, 1, 1]
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        store.read_best_model()


def write_version_3_state(store, state, history):
    """Store each value in one row, and the residual in the algorithm's state."""
    weights, arrays = state.get_published_vector().data, pack_arrays(state.algorithm_state)
    store.set_metadata(weights=weights, state=arrays, snapshot=history.snapshot)


def test_model_does_not_depend_on_how_the_state_is_kept(monkeypatch):
    # The job is long enough for a residual, and its devices miss rounds, so they need earlier deltas.
    job = {"rounds": 24, "round": {"devices": 2}}
    expected = simulate_digits(job)
    monkeypatch.setattr(state_store, "MAX_VALUE_BYTES", 1000)
    monkeypatch.setattr(model_history, "MIN_LARGE_MODEL_SIZE", 0)
    # A simulated run then unloads too.
    monkeypatch.setattr("broker_server.run.stored_run.DirectoryDisk", object)
    actual = simulate_digits(job)
    assert compute_max_difference(actual.model, expected.model) == 0
    assert actual.metrics == expected.metrics  # They include the bytes of each round.
    monkeypatch.undo()
    monkeypatch.setattr(RunStateStore, "write_server_state", write_version_3_state)
    assert compute_max_difference(simulate_digits(job).model, expected.model) == 0


def test_digests_do_not_change_when_the_compiler_process_pickles_its_result():
    for plan in Plan.load(DIGITS_PLAN)[0], Plan.create_placeholder(3):
        assert pickle.loads(pickle.dumps(plan)).to_bytes() == plan.to_bytes()
    preprocessing = Preprocessing(mean=(0.1,), scale=(3.0,), tokenizer=b"\xff")
    assert msgspec.json.encode(pickle.loads(pickle.dumps(preprocessing))) == msgspec.json.encode(
        preprocessing
    )


def test_child_process_receives_a_job_with_its_directory(tmp_path):
    job = Job.load({"model": {"source": "missing.plan"}}, (), tmp_path)
    assert call_in_child_process(partial(getattr, job, "base_directory")) == tmp_path


def test_child_process_has_no_arguments_and_exits_if_its_parent_is_killed():
    child_script = (
        "import os, sys, time; print(sys.argv[1:], flush=True); os.kill(os.getppid(), 9); "
        "time.sleep(20); print('orphan', flush=True)"
    )
    script = (
        "from functools import partial; from broker_server.jobs.child_process import call_in_child_process\n"
        f"call_in_child_process(partial(exec, {child_script!r}))"
    )
    assert subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE).stdout == b"[]\n"
