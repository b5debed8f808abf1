"""The logits that transformers and mlx-lm give when they load an exported folder themselves."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from homespun.errors import HomespunError
from homespun.hardware.devices import Device, import_mlx
from homespun.model.hf_info import CODE, HfConfig
from homespun.storage.safetensors_io import Array

log = logging.getLogger(__name__)


def transformers_logits(folder: Path, prompts: Sequence[list[int]], device: Device, hf_config: HfConfig) -> Array:
    """Those after each prompt, in float32. Beside an MLX device it computes on the CPU. `hf_config` is the run's."""
    import torch
    import transformers

    from homespun.backends.torch.hf_build import auto_class, model_options, optional_towers

    trusted = CODE in hf_config
    transformers.logging.set_verbosity_error()
    target = device.name if device.backend == "torch" else "cpu"
    if device.kind == "cuda":
        torch.cuda.empty_cache()
    showed_progress = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        with optional_towers():
            options = model_options(config, trusted) | {"output_loading_info": True}
            model, problems = auto_class(config, hf_config).from_pretrained(folder, **options)
        model.to(target)
    except Exception as error:  # each architecture can fail in its own way
        raise _cannot_load("transformers", error) from None
    finally:
        if showed_progress:
            transformers.logging.enable_progress_bar()

    if missing := problems["missing_keys"]:  # those of a tower, or the logits will differ
        log.warning("The export lacks %s (%d in all), which transformers fills at random.", min(missing), len(missing))

    # A long prompt's logits would be large, so the head gets the last position alone.
    model.get_output_embeddings().register_forward_pre_hook(lambda head, inputs: inputs[0][:, -1:])
    with torch.no_grad():
        outputs = [model(input_ids=torch.tensor([tokens], device=target), use_cache=False) for tokens in prompts]
    return np.stack([output.logits[0, -1].float().cpu().numpy() for output in outputs])


def mlx_lm_logits(folder: Path, prompts: Sequence[list[int]]) -> Array:
    """Those after each prompt, in float32."""
    mx = import_mlx()
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.utils import load_model

    try:
        model, _ = load_model(folder, lazy=True)
        model.set_dtype(mx.float32)
        logits = []
        for tokens in prompts:
            cache = make_prompt_cache(model)
            model(mx.array([tokens[:-1]]), cache=cache)  # whose logits are never evaluated
            logits.append(np.array(model(mx.array([tokens[-1:]]), cache=cache)[0, -1].astype(mx.float32)))
    except Exception as error:
        raise _cannot_load("mlx-lm", error) from None
    return np.stack(logits)


def _cannot_load(library: str, error: Exception) -> HomespunError:
    reason = " ".join(str(error).split())
    return HomespunError(f"{library} cannot run the export ({reason:.200}), so nothing was written.")
