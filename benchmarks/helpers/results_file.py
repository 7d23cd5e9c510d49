"""A cache of measurements in a JSON Lines file, so that a benchmark repeats no finished run."""

import json


class ResultsFile:
    """The measurements in the file `path`, by key. If `path` is None, they are kept only in memory."""

    def __init__(self, path):
        self._path = path
        lines = path.read_text().splitlines() if path and path.exists() else []
        self._results = {tuple(key): values for key, values in map(json.loads, lines)}

    def get_or_measure(self, key, measure):
        """Return the values stored for the tuple `key`. If there are none, store those of `measure()`."""
        if key not in self._results:
            self._results[key] = measure()
            if self._path:
                with self._path.open("a") as file:
                    print(json.dumps([key, self._results[key]]), file=file)
        return self._results[key]
