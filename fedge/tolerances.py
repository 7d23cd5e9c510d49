"""How much of an update the auto codec may hold back. A tolerance is a fraction of the update's norm.

What is held back is sent later, so a tolerance t delays steady progress by t / (1 - t) messages.
"""

# A job of this many rounds may have a delay of one. The delay grows with the square of the count, because a
# short job has few chances to make up for it.
UNIT_DELAY_ROUNDS = 22
# The same for the download of a model with BatchNorm, which loses accuracy that the devices' check misses.
BATCH_NORM_UNIT_DELAY_ROUNDS = 62
# The delay is also at most this fraction of the sender's messages in the job, and at most MAX_DELAY.
DELAY_FRACTION = 0.1
MAX_DELAY = 7.0
# Progress is fastest in the first rounds, so the delay grows by at most this much in each.
GROWTH_RATE = 0.5
# Near the end, the delay is at most one or this fraction of the messages, plus DRAIN_RATE for each one left.
FINAL_DELAY_FRACTION = 0.04
DRAIN_RATE = 0.3
# Each byte of a download goes to the whole fleet, however few devices train. The delay grows with this power
# of that ratio, up to MAX_FAN_OUT.
FAN_OUT_EXPONENT = 0.2
MAX_FAN_OUT = 10.0
# The root mean square of the error of unbiased rounding, in steps.
ERROR_PER_STEP = 6**-0.5
# A payload below this size would be mostly overhead, so a small model gets the precision that fits in it.
MIN_PAYLOAD_BYTES = 192


def compute_max_tolerance(
    round_number: int, round_count: int, remaining_count: int, send_rate: float = 1.0, fan_out: float = 1.0
) -> float:
    """Return the tolerance in `round_number` of about `round_count`, with `remaining_count` to follow.

    The sender takes part in `send_rate` of the rounds, and has `fan_out` receivers per device that trains.
    """
    message_count = send_rate * round_count
    final_delay = max(FINAL_DELAY_FRACTION * message_count, 1) + DRAIN_RATE * send_rate * remaining_count
    delay = min(DELAY_FRACTION * message_count, MAX_DELAY, GROWTH_RATE * round_number, final_delay)
    delay *= min(fan_out, MAX_FAN_OUT) ** FAN_OUT_EXPONENT
    return min(delay / (1 + delay), compute_short_job_tolerance(round_count, UNIT_DELAY_ROUNDS))


def compute_short_job_tolerance(round_count: int, unit_delay_rounds: int) -> float:
    """Return the tolerance of a job of `round_count` rounds, if `unit_delay_rounds` allow a delay of one."""
    return round_count**2 / (round_count**2 + unit_delay_rounds**2)


def limit_for_small_model(tolerance: float, parameter_count: int) -> float:
    """Return `tolerance`, or the smaller one at which `parameter_count` values take MIN_PAYLOAD_BYTES."""
    bits_per_value = 8 * MIN_PAYLOAD_BYTES / max(parameter_count, 1)
    return min(tolerance, 1.2 * 2**-bits_per_value)
