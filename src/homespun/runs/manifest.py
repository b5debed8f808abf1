"""run.json, which says what a run is. A resume must agree with it. Only a reward that failed may be replaced."""

from dataclasses import asdict, dataclass, field
from typing import Any

from homespun.data.dataset import FIRST_SPLIT
from homespun.model.config import LIBRARY
from homespun.model.hf_info import CAUSAL_LM

# The types that Homespun's own decoder computed before runs began to record who computes their model.
FIRST_NATIVE_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen2_vl", "qwen2_5_vl", "idefics3", "smolvlm")


@dataclass(frozen=True)
class Lineage:
    """Where a run with `continue_from` began. The fields' names are part of the stored format."""

    name: str  # the parent's absolute path, as it was then
    step: int  # the step of the parent's checkpoint
    steps: int  # of all the ancestors together
    updates: int  # likewise. The optimizer's bias correction counts on from here
    seed: int  # of the data's order
    drawn: list[tuple[int, int]]  # the steps and the batch size of each ancestor that drew from this same order
    held_out: list[tuple[int, int]]  # spans of the token file that are not trained on. With none, the split is as usual


@dataclass(frozen=True)
class RunManifest:
    settings: dict[str, Any]  # the resolved config
    given: list[str]  # the names of the settings that the user gave
    contents: dict[str, str]  # a digest of each input, by the setting that names it
    config: dict[str, Any]  # the model's config.json
    chat: bool  # whether the model is trained through a chat template
    base: dict[str, Any] | None  # the `name`, `version` and `key` of the model that fine-tuning began from
    lora: dict[str, Any] | None  # a LoraConfig, as JSON
    quantized: dict[str, Any]  # a QuantConfig for each quantized module, as JSON
    tokenizer_files: dict[str, str] = field(default_factory=dict)  # a digest of each. Older runs have none
    split_version: int = FIRST_SPLIT  # of the rule by which validation data is held out
    val_examples: int | None = None  # 0 if validation scores the training data. Older runs do not say
    held_out_digests: list[int] = field(default_factory=list)  # of the chats held out of `data`, if it is edited later
    parent: Lineage | None = None
    data_kind_name: str | None = None  # as which kind the data was opened. Older runs had only chats and text
    found_kind_name: str | None = None  # what its files held, such as pairs that were opened as labelled answers
    reward_failed_at: int | None = None  # the step after which a reward last failed
    run_id: str | None = None  # the same in each machine's copy. A run gets it when it is first offered to others

    @property
    def data_kind(self) -> str:
        return self.data_kind_name or ("chat" if self.chat else "text")

    @property
    def found_kind(self) -> str:
        return self.found_kind_name or self.data_kind

    @property
    def objective(self) -> str:
        return self.settings.get("objective", "sft")  # older runs had no other

    def to_json(self) -> dict[str, Any]:
        """The keys are part of the stored format, and stay as they are when a field is renamed."""
        record = {
            "settings": self.settings,
            "given": self.given,
            "contents": self.contents,
            "config": self.config,
            "chat": self.chat,
            "base": self.base,
            "lora": self.lora,
            "packed": self.quantized,
            "tokenizer_files": self.tokenizer_files,
            "split_version": self.split_version,
            "val_examples": self.val_examples,
            "held_out_digests": self.held_out_digests,
            "reward_failed_at": self.reward_failed_at,
            "parent": asdict(self.parent) if self.parent else None,
            "data_kind": self.data_kind_name,
            "found_kind": self.found_kind_name,
        }
        return record | {"id": self.run_id} if self.run_id else record

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "RunManifest":
        config = record["config"]
        if LIBRARY not in config and config.get("model_type") not in FIRST_NATIVE_TYPES:
            config = config | {LIBRARY: True} | ({CAUSAL_LM: True} if "text_config" in config else {})
        return cls(
            settings=record["settings"],
            given=record["given"],
            contents=record["contents"],
            config=config,
            chat=record["chat"],
            base=record["base"],
            lora=record["lora"],
            quantized=record["packed"],
            tokenizer_files=record.get("tokenizer_files", {}),
            split_version=record.get("split_version", FIRST_SPLIT),
            val_examples=record.get("val_examples"),
            held_out_digests=record.get("held_out_digests", []),
            reward_failed_at=record.get("reward_failed_at"),
            parent=Lineage(**record["parent"]) if record.get("parent") else None,
            data_kind_name=record.get("data_kind"),
            found_kind_name=record.get("found_kind"),
            run_id=record.get("id"),
        )
