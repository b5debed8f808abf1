"""Adding its vision tower to a multimodal model, which is opened without one."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from homespun.loading.model_folder import open_weights
from homespun.loading.pretrained import Pretrained, Weights
from homespun.model.config import read_model_config
from homespun.model.families import OPTIONAL_TOWERS
from homespun.model.hf_info import TOWER
from homespun.storage.direct_io import Extent
from homespun.storage.safetensors_io import Array


def has_unloaded_tower(model: Pretrained) -> bool:
    config = model.model_spec.config
    is_published_with_one = model.config.get("model_type") in OPTIONAL_TOWERS and model.config.get("vision_config")
    return config.is_multimodal and bool(is_published_with_one) and config.tower is None


def with_tower(model: Pretrained) -> Pretrained:
    """The model that reads images too, or `model` itself if it has no tower to add. This needs transformers."""
    if not has_unloaded_tower(model):
        return model
    config = model.config | {TOWER: True}
    model_spec = replace(model.model_spec, config=read_model_config(config, model.name))
    if model.base:
        return replace(model, config=config, model_spec=model_spec, base=with_tower(model.base))

    def read_weights() -> Weights:
        weights = model.weights  # this may download the files
        if model.open_origin:
            return RunWithTower(weights, with_tower(model.open_origin()))
        return open_weights(model.path, model_spec, config)

    return replace(model, config=config, model_spec=model_spec, read_weights=read_weights)


class RunWithTower(Mapping[str, Array]):
    """A run that trained all of the decoder on text holds no tower. The model that it began from has one."""

    def __init__(self, decoder: Weights, origin: Pretrained) -> None:
        self.decoder = decoder
        self.origin = origin
        self.paths = decoder.paths
        self.names = dict.fromkeys([*decoder, *origin.model_spec.tower])

    def extent(self, name: str) -> Extent | None:
        return self.decoder.extent(name) if name in self.decoder else None

    def read(self, name: str, rows: slice) -> Array:
        return self.decoder.read(name, rows) if name in self.decoder else self.origin.merged(name, rows)

    def __getitem__(self, name: str) -> Array:
        return self.decoder[name] if name in self.decoder else self.origin.merged(name)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)
