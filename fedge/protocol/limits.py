"""The sizes, counts and intervals on which the server and its devices agree."""

CHUNK_BYTES = 60_000  # The maximum. With its envelope and topic, a packet stays under 64 KB.
MIN_CHUNK_BYTES = 1024
WINDOW_CHUNKS = 8  # The maximum number of chunks in flight.
MAX_BLOB_BYTES = 2**30
POLL_INTERVAL_SECONDS = 30.0  # The default interval between the check-ins of a device that awaits a task.
IDLE_POLL_INTERVAL_SECONDS = 840.0  # The same if no task is expected. It is three keep-alive intervals.
TASK_ACK_DELAY_SECONDS = 2.0  # A device reports that it is busy if a task takes longer than this.
DEFAULT_WAKE_PERIOD_SECONDS = 3600  # That of the timer in deploy/.
MAX_WAKE_PERIOD_SECONDS = 31 * 86_400
MAX_WAKE_IDLE_SECONDS = 20.0  # The server ends a wake after this long without a task.
MAX_ROUND_TRIP_SECONDS = 20
SHORT_DIGEST_BYTES = 8
MAX_CONCURRENT_RUNS = 8
# A device keeps the files of this many closed runs, which may be extended, deployed or started from.
MAX_CLOSED_RUNS = 2
MAX_SLOT_COUNT = 64  # In a manifest.
MAX_DEVICE_RUNS = 32  # The most runs that a device has open, including those of deployments.
