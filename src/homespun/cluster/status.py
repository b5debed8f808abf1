"""What one machine of a cluster keeps telling the others. It is also the machine's heartbeat."""

import secrets
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self, get_args

from pydantic import BaseModel, ConfigDict, Field

from homespun.cluster.addresses import Address
from homespun.hardware.devices import Device, installed

# Both times were chosen by hand, for a local network.
POST_SECONDS = 0.25  # Between posts at start-up. During training, they are four times as far apart.
FRESH_SECONDS = 3.0  # A machine that has been silent for longer may be gone.

MAX_STATUS_BYTES = 2**16
MAX_ERROR_CHARACTERS = 4000  # An error must fit in a status.

Stage = Literal["met", "opened", "prepared", "ready", "running"]
STAGES: tuple[Stage, ...] = get_args(Stage)  # In the order in which a machine goes through them.


class Fault(NamedTuple):
    """Something that a restart from the last checkpoint may cure, such as a killed process or a lost connection."""

    reason: str  # A sentence without its full stop.
    # The machines that may have caused it, by their index in the attempt. None has, if one has merely gone away.
    suspects: tuple[int, ...] = ()


class MachineStatus(BaseModel):
    """Unknown fields are ignored, so that a newer version can still be named."""

    model_config = ConfigDict(frozen=True, strict=True, ser_json_inf_nan="constants")

    nonce: str  # Random, and new each time the command is started.
    devices: list[str] = Field(min_length=1)
    gpu_serials: list[str]
    system: str  # As `sys.platform` spells it.
    has_mlx: bool
    gateway: Address | None = None  # Only a cluster with a code has gateways.
    stage: Stage | None = None

    # An attempt is one start of the workers. There is another after each fault.
    ready_id: str | None = None  # New each time this machine gets ready for an attempt.
    attempt_id: str | None = None  # Of the latest attempt for which this machine started its workers.
    # By worker label, how long it has been waiting in one collective, or None while it is seen to make progress.
    wait_seconds: dict[str, float | None] = {}
    fault: Fault | None = None  # Why this machine gave up that attempt.

    # Leaving.
    error: str | None = None  # An error that a restart would not cure.
    exit_status: int = 1  # Goes with `error`.
    left: bool = False

    # It grows with every change. A post that was under way when a link was cut may arrive after later ones.
    revision: int = 0
    age: float = 0.0  # Seconds since it was posted. Machines' clocks differ, so each adds the time that it held it for.

    @classmethod
    def of_this_machine(cls, devices: Sequence[Device], **fields: Any) -> Self:
        return cls(
            nonce=secrets.token_hex(8),
            devices=[device.name for device in devices],
            gpu_serials=[device.serial for device in devices if device.serial],
            system=sys.platform,
            has_mlx=installed("mlx"),
            **fields,
        )

    @property
    def has_trained(self) -> bool:
        return self.attempt_id is not None

    @property
    def post_seconds(self) -> float:
        return 4 * POST_SECONDS if self.stage == "running" else POST_SECONDS

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def revised(self, **changes: Any) -> Self:
        """As `replace`, for a machine that changes its own status."""
        return self.replace(**changes, revision=self.revision + 1)

    def is_outdated_by(self, other: "MachineStatus") -> bool:
        return self.nonce == other.nonce and self.revision < other.revision

    def older(self, seconds: float) -> Self:
        return self.replace(age=self.age + seconds)


def error_fields(error: Exception) -> dict[str, Any]:
    """The fields of a status that tell the others of this error."""
    text = str(error) or type(error).__name__
    text = text.encode(errors="replace").decode()  # A file's name may not be valid Unicode.
    return {"error": text[:MAX_ERROR_CHARACTERS], "exit_status": getattr(error, "status", 1)}
