"""Pretraining from the config.json of any architecture, with random initial weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from homespun.errors import InputError
from homespun.loading.model_folder import read_description
from homespun.model.architecture import ModelConfig
from homespun.model.config import read_model_config, trust_and_apply_pattern
from homespun.model.families.multimodal import decoder_config
from homespun.model.families.vision import IMAGES
from homespun.settings.presets import scratch_defaults
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import ARCHITECTURE_SETTINGS, Settings
from homespun.storage import hub
from homespun.training.checks import refuse_unused

MAX_VOCAB_PADDING = 1.02  # published models pad their embedding to a round size, by less than this


@dataclass(frozen=True)
class Architecture:
    """What `from_scratch` takes from a model."""

    hf_config: dict[str, Any]
    model_config: ModelConfig
    folder: Path

    @classmethod
    def open(cls, settings: Settings) -> "Architecture":
        refuse_unused(settings, ARCHITECTURE_SETTINGS, f"{settings.model} has its own architecture")
        if settings.init == "bigram":
            raise InputError(f"init bigram is for the presets, and {settings.model} has its own architecture.")
        folder, hf_config = read_description(settings.model, None, settings.trust_remote_code)
        hf_config = {key: value for key, value in hf_config.items() if not key.startswith(("quantization", IMAGES))}
        model_config = read_model_config(hf_config, settings.model)
        if model_config.tower:
            raise InputError(f"from_scratch is for text models, and {settings.model} reads images.")
        return cls(hf_config, model_config, folder)

    def defaults(self, settings: Settings, tokens: float | None = None) -> dict[str, Any]:
        """A model that comes with a tokenizer keeps it."""
        context = self.model_config.context
        defaults = scratch_defaults(settings, self.model_config.width, context, tokens)
        defaults["vocab_size"] = self.model_config.vocab_size
        if self.model_config.library and defaults["seq_len"] > context:
            raise InputError(f"seq_len is {defaults['seq_len']}, and {settings.model} has {context} positions.")
        if (self.folder / "tokenizer.json").exists() and not (settings.tokenizer or settings.vocab_size):
            defaults["tokenizer"] = settings.model if hub.is_hub_id(settings.model) else str(self.folder.resolve())
        return defaults

    def for_tokenizer(self, config: RunConfig, vocab_size: int, eos_id: int) -> dict[str, Any]:
        """The config.json to train. An embedding that is only padded a little keeps its size."""
        # Of a multimodal model, only the decoder is built.
        hf_config = self.hf_config if self.model_config.library else decoder_config(self.hf_config)
        published_size = hf_config.get("vocab_size", 0)
        if vocab_size <= published_size < vocab_size * MAX_VOCAB_PADDING:
            vocab_size = published_size
        tokens = {"vocab_size": vocab_size, "bos_token_id": eos_id, "eos_token_id": eos_id, "pad_token_id": None}
        return trust_and_apply_pattern(hf_config | tokens, config, eos_id)
