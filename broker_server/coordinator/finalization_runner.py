"""Where a stage's finalization runs."""

from collections.abc import Callable
from concurrent.futures import Future

from broker_server.run.run import PhaseResult, StageResult

# Starts a finalization, on any thread, and returns its future.
FinalizationRunner = Callable[[Callable[[], StageResult | PhaseResult]], Future[StageResult | PhaseResult]]


def run_synchronously(finalize: Callable[[], StageResult | PhaseResult]) -> Future[StageResult | PhaseResult]:
    """Call `finalize` on this thread, and return a completed future. Virtual clocks use this runner."""
    future: Future[StageResult | PhaseResult] = Future()
    future.set_result(finalize())
    return future
