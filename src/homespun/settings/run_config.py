"""The settings of a run, once the defaults that depend on the model and the data have been filled in."""

from typing import Any, NamedTuple

from homespun.settings.schema import Method, ObjectiveName, OptimizerName, ScheduleName, Settings


class PresetSizes(NamedTuple):
    """The architecture of a preset that is pretrained, with the user's changes."""

    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    tie_embeddings: bool
    attention_bias: bool
    mlp_bias: bool
    rope_theta: float


class RunConfig(Settings):
    """`Settings` has what the user gave, and None for the rest. Here, what every run needs has a value.

    A setting that does not apply to this run, such as `lora_rank` in a full fine-tune, stays None.
    """

    name: str
    method: Method
    objective: ObjectiveName = "sft"  # which is what a run that was stored without one had
    seq_len: int
    batch_size: int
    optimizer: OptimizerName
    lr: float
    schedule: ScheduleName
    warmup: float
    weight_decay: float
    beta2: float

    @property
    def uses_reference(self) -> bool:
        """Whether the run needs the weights that it began with for as long as it trains."""
        return self.objective in ("dpo", "kto") or (self.objective == "grpo" and bool(self.beta))

    def hub_tokens_needed(self) -> int | None:
        """How much of a hub dataset the run needs. None stands for all of it."""
        if self.hub_tokens:
            return self.hub_tokens
        if self.steps:
            return self.steps * self.batch_size * self.seq_len
        return self.tokens

    def preset_sizes(self) -> PresetSizes:
        """Only for a run that pretrains a preset."""
        values: dict[str, Any] = {name: getattr(self, name) for name in PresetSizes._fields}
        assert None not in values.values(), f"{self.model} is not a preset"
        return PresetSizes(**values)
