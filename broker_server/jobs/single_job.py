"""The run source of `fedge serve JOB`."""

import math

from broker_server.jobs.open_runs import RunRequest, open_run
from broker_server.monitoring.terminal import TerminalDisplay
from broker_server.state_machine import ServerStateMachine


class SingleJob:
    """A `RunSource` with one run, whose failure ends the server. With `stay`, it is never done."""

    is_single_job = True
    next_deadline = math.inf
    display: TerminalDisplay  # The caller sets this before the server starts.

    def __init__(self, request: RunRequest, stay: bool) -> None:
        self._request = request
        self._stay = stay
        self.run, self._close_run = open_run(request)
        self.is_done = False

    def close(self) -> None:
        """Close the run's database."""
        self._close_run()

    def reopen_runs(self) -> None:
        self._close_run()
        self.run, self._close_run = open_run(self._request)

    def add_runs(self, server: ServerStateMachine, now: float) -> None:
        self._coordinator = server.add_run(self.run, now)

    def update_runs(self, server: ServerStateMachine, now: float) -> None:
        self.display.show_progress(self._coordinator, self._coordinator.take_finished_rounds())
        for failed_run in server.take_failed_runs():
            raise failed_run.error
        self.run.write_due_models()
        self.is_done = self._coordinator.is_done and not self._stay
