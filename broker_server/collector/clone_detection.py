"""Distinguishes a cloned device from one whose state was restored from a backup.

Both start with a boot count that the server has already seen. The server tells such a process to raise its
count, and then gives the same instruction to the process that it displaced. Only a clone can obey twice.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(slots=True)
class RivalInstances:
    """The instance numbers of other processes that have used the keys of a session's device."""

    outdated: int | None = None  # The last one that was told to raise its boot count.
    displaced: int | None = None  # The one that this session replaced by raising its own.
    evicted: int | None = None  # The one that was told to exit.

    def classify_successor(self, instance: int) -> Literal["restart", "takeover", "clone"]:
        """Return why the process `instance`, which has a higher boot count, replaces the session."""
        if instance == self.displaced:
            return "clone"
        return "takeover" if instance == self.outdated else "restart"
