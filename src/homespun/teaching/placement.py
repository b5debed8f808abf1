"""Putting a teacher on a device: by itself before the student, or beside it."""

from dataclasses import dataclass, replace

from homespun.backends.device_choice import usable_device
from homespun.backends.engine import Engine, ExecutionConfig
from homespun.errors import InputError
from homespun.hardware.devices import Device
from homespun.inference.loading import base_files, disk_shortage, load_planned
from homespun.loading.pretrained import Pretrained
from homespun.planning.execution import choose_precision
from homespun.planning.inference import PASS_TOKENS, InferencePlanner
from homespun.planning.memory import requires_blockwise
from homespun.planning.planner import DevicePlan
from homespun.selftest.trial import Trial
from homespun.selftest.verdicts import without_failed_paths
from homespun.settings.run_config import RunConfig
from homespun.units import size


@dataclass(frozen=True)
class Placement:
    teacher: Pretrained
    device: Device
    execution: ExecutionConfig
    peak_bytes: int  # of the whole process

    @classmethod
    def alone(cls, teacher: Pretrained, config: RunConfig, plan: DevicePlan) -> "Placement":
        """Whole if it fits, and else streamed. `plan` is the student's."""
        device, seq_len = plan.device, plan.workload.seq_len
        precision = choose_precision(config.precision, device, teacher.model_spec.config)
        offload = "off" if config.offload == "off" else "auto"

        def placed(tokens: int) -> Placement:
            planner = InferencePlanner(teacher.model_spec, device, tokens, stored_dtype=teacher.stored_dtype)
            execution = planner.choose([precision], offload)
            micro_batch = max(execution.micro_batch * tokens // seq_len, 1)
            return cls(teacher, device, replace(execution, micro_batch=micro_batch), planner.peak(execution))

        placement = placed(seq_len)
        if placement.execution.offload and seq_len < PASS_TOKENS:  # it is read once for each micro-batch
            larger = placed(PASS_TOKENS)
            return larger if larger.fits else placement
        return placement

    @classmethod
    def beside_student(cls, teacher: Pretrained, plan: DevicePlan) -> "Placement":
        """Whole, as `plan` has counted it."""
        blockwise = requires_blockwise(teacher.model_spec.config, plan.device, plan.workload.seq_len)
        execution = ExecutionConfig(precision=plan.execution.precision, attention="blockwise" if blockwise else "fused")
        return cls(teacher, plan.device, execution, plan.summary.peak_bytes)

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.device.budget

    def require_room(self, config: RunConfig) -> None:
        if config.force:
            return
        if not self.fits:
            despite = " even with its layers streamed" if self.execution.offload else ""
            can_stream = config.offload == "off" and not self.teacher.model_spec.config.library
            raise InputError(
                f"The teacher, {self.teacher.name}, needs {size(self.peak_bytes)} of memory{despite}, and the budget "
                f"on {self.device.name} is {size(self.device.budget)}. Use a quantized or smaller teacher, or "
                f"{'--offload auto' if can_stream else 'a lower --seq-len'}."
            )
        if shortage := disk_shortage(base_files(self.teacher), self.execution):
            raise InputError(f"{shortage}. Free some space, or set HOMESPUN_CACHE to a folder on another disk.")

    def tested(self) -> "Placement":
        """Without the fast paths that fail their self-test for this model."""
        model_spec = self.teacher.model_spec
        usable_device(self.device.name, model_spec)
        trial = Trial.like(self.device, model_spec, self.execution.precision)
        return replace(self, device=without_failed_paths(self.device, trial))

    def load(self) -> Engine:
        return load_planned(self.teacher, self.device, self.execution, self.peak_bytes, base_files(self.teacher))
