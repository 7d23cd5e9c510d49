"""Measure the memory allocated by the median of 1,000 int8 updates of 5M parameters in a 5 GB file.

    python -m benchmarks.aggregation.disk

Linux only. RLIMIT_DATA makes any allocation above the limit fail. It does not count mapped files.
"""

import mmap
import re
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from fedge import aggregate, codecs

DEVICE_COUNT = 1000
PARAMETER_COUNT = 5_000_000
MEMORY_LIMIT_BYTES = 256 << 20


def get_data_segment_bytes():
    """Return the size of this process's data segment (VmData)."""
    return int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


if __name__ == "__main__":
    values = np.random.default_rng(0).standard_normal(PARAMETER_COUNT + DEVICE_COUNT, dtype=np.float32)
    with tempfile.TemporaryFile() as file:
        for device_index in range(DEVICE_COUNT):
            payload_bytes = file.write(
                codecs.encode(values[device_index : device_index + PARAMETER_COUNT], "int8", device_index)
            )
        file.flush()
        mapped_file = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        payloads = [
            mapped_file[device_index * payload_bytes :][:payload_bytes]
            for device_index in range(DEVICE_COUNT)
        ]
        initial_bytes = get_data_segment_bytes()
        start_time = time.perf_counter()
        resource.setrlimit(resource.RLIMIT_DATA, (initial_bytes + MEMORY_LIMIT_BYTES, resource.RLIM_INFINITY))
        median = aggregate.median(payloads)
        print(f"{time.perf_counter() - start_time:.1f} s within a limit of {MEMORY_LIMIT_BYTES >> 20} MiB")
        print(f"{(get_data_segment_bytes() - initial_bytes) >> 20} MiB more data, including the result")
        expected = np.median(values[:DEVICE_COUNT])
        print(f"first coordinate {median[0]:.4f}; before quantization {expected:.4f}")
