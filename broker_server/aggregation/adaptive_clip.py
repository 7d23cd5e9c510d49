"""A clipping norm that follows the median norm of the updates (Andrew et al., 2021, arXiv 1905.03871).

Each device votes on whether its norm is at most the estimate, and the noisy mean of the votes moves the
estimate. The estimate is kept relative to the learning rate, so that it does not lag behind a schedule.
"""

import math

import numpy as np

from fedge.algorithms.fedavg import StateArrays
from fedge.settings import MAX_CLIP, MIN_CLIP, Training

# The change in the logarithm of the estimate after a unanimous vote. It is divided by one more each time that
# the vote changes its sign (Kesten, 1958), so that a poor initial estimate costs few rounds.
INITIAL_STEP = 0.7
MIN_STEP = 0.15
MAX_STEP_NOISE = 0.1  # The most that noise may add to a step, as a standard deviation.
# With more noise than this on the mean of all votes of a run, the votes are not worth their cost.
MAX_RUN_VOTE_STDDEV = 1.0

# In the algorithm's state: the logarithm of the estimate's change, the last vote, and the sign changes.
STATE_KEY = "@clip"


def estimate_median_norm(state: StateArrays, training: Training, parameter_count: int) -> float:
    """Return the estimate in `state` for a round with `training`, on a model of `parameter_count`."""
    # A gradient's norm is of the order of 1, and Adam moves each parameter by about the learning rate.
    step_norm = training.learning_rate * (math.sqrt(parameter_count) if training.optimizer == "adam" else 1)
    log_factor = state[STATE_KEY][0] if STATE_KEY in state else 0.0
    return min(max(step_norm * training.epochs * math.exp(log_factor), MIN_CLIP), MAX_CLIP)


def apply_votes(state: StateArrays, mean_vote: float, vote_stddev: float) -> StateArrays:
    """Return the part of `state` that changes after a noisy `mean_vote` with the noise `vote_stddev`."""
    log_factor, last_vote, reversal_count = state.get(STATE_KEY, np.zeros(3))
    reversal_count += mean_vote * last_vote < 0
    step = min(max(INITIAL_STEP / (1 + reversal_count), MIN_STEP), MAX_STEP_NOISE / vote_stddev)
    max_vote = 1 + 2 * vote_stddev  # This limits the effect of a faulty device.
    log_factor -= step * min(max(mean_vote, -max_vote), max_vote)
    max_log_factor = math.log(MAX_CLIP)
    return {
        STATE_KEY: np.array([np.clip(log_factor, -max_log_factor, max_log_factor), mean_vote, reversal_count])
    }
