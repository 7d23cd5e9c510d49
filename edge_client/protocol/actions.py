"""What the device's state machine asks its driver to do."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from edge_client.protocol.model_store import SlotChange
from edge_client.protocol.work_items import LimitTraining, WorkItem
from fedge.protocol.envelope import Publish
from fedge.protocol.messages import SleepAdvice


@dataclass(frozen=True)
class DeviceEvent:
    """A notification that the driver may have to act on.

    "cancel": abort the running work. "unable": the device can work on none of its jobs.
    "settled": an update has its receipt. "delivered": its jobs are over, but the server has yet to learn
    that it holds their models. "done": the server has learned that too.
    """

    kind: Literal["enrolled", "refused", "cancel", "unable", "settled", "delivered", "done"]
    reason: str = ""


Action: TypeAlias = Publish | WorkItem | SlotChange | DeviceEvent | SleepAdvice | LimitTraining
