"""Writing an export. Its folder appears only once it has been read back and gives the trained model's logits."""

import logging
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from homespun.errors import InputError
from homespun.exporters.adapters import joined_spec, write_mlx_adapter, write_peft_adapter
from homespun.exporters.folder import write_hf_folder, write_mlx_folder
from homespun.exporters.gguf_adapter import write_gguf_adapter
from homespun.exporters.gguf_architectures import find_architecture
from homespun.exporters.gguf_file import warn_of_differences, write_gguf
from homespun.exporters.gguf_reading import bits_per_weight
from homespun.exporters.k_quants import K_QUANTS, find_quantizer, write_k_quant
from homespun.exporters.mlx_config import mlx_lm_config, mlx_lm_has_windows, warn_of_longrope
from homespun.exporters.model_card import write_model_card
from homespun.exporters.report import ExportPath, Gain
from homespun.exporters.verification import read_back, verify_export
from homespun.hardware.devices import Device
from homespun.inference.loading import require_streamable
from homespun.loading.pretrained import Pretrained
from homespun.model.mlx_lm_config import config_for_mlx_lm
from homespun.storage.files import new_folder, require_vacant

log = logging.getLogger(__name__)

ADAPTER_FORMATS = ("adapter", "mlx-adapter", "gguf-adapter")
GGUF_FORMATS = ("gguf", "gguf-adapter")
FORMATS = ("hf", "mlx", "gguf", *ADAPTER_FORMATS)
QUANTIZED_DTYPES = ("q8_0", *K_QUANTS)
DTYPES = ("float32", "float16", "bfloat16", *QUANTIZED_DTYPES)
DTYPE_ALIASES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}  # llama.cpp's spellings
PEFT_MAMBA_TYPES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")  # in which it refuses `out_proj`

# It takes a model, its export as read back, and a folder for temporary files. A higher package reads a run's data.
MeasureGain = Callable[[Pretrained, Pretrained, Path, Device, str], Gain | None]


def write_export(
    model: Pretrained,
    path: Path,
    export_format: str,
    dtype: str | None,
    quant_bits: int | None,
    device: Device,
    offload: str = "auto",
    measure_gain: MeasureGain | None = None,
) -> ExportPath:
    if not dtype:
        dtype = "float16" if export_format == "gguf" or quant_bits else "float32"
    dtype = DTYPE_ALIASES.get(dtype.lower(), dtype.lower())
    _check_architecture(model, export_format, quant_bits)
    _check_options(export_format, dtype, quant_bits)
    _check_attention(model, export_format)
    if export_format in ADAPTER_FORMATS:
        _check_adapters(model, export_format)
    _check_destination(model, path)
    require_streamable(model, offload)
    if dtype in K_QUANTS:
        find_quantizer(dtype)  # refuses if there is none

    result = ExportPath(path)
    written = model
    storage = f"{quant_bits} bits" if quant_bits else dtype
    with new_folder(path.resolve()) as folder:
        if export_format == "adapter":
            write_peft_adapter(model, folder)
        elif export_format == "mlx-adapter":
            write_mlx_adapter(model, folder)
        elif export_format == "gguf-adapter":
            write_gguf_adapter(model, folder)
        elif dtype in K_QUANTS:
            written = write_k_quant(model, folder, dtype)
        elif export_format == "gguf":
            write_gguf(model, folder, dtype)
        elif export_format == "mlx":
            write_mlx_folder(_with_keys_for_mlx_lm(model), folder, dtype, quant_bits)
        else:
            write_hf_folder(model, folder, dtype)
        verify_export(written, folder, export_format, storage, device, offload)

        if export_format == "gguf":
            result.bits_per_weight = bits_per_weight(folder)
            log.info("The file has %.2f bits per weight.", result.bits_per_weight)
        if measure_gain and (quant_bits or dtype in QUANTIZED_DTYPES):
            result.gain = measure_gain(model, read_back(model, folder, export_format), folder, device, offload)
        write_model_card(model, folder, export_format, storage, result)
    return result


def _with_keys_for_mlx_lm(model: Pretrained) -> Pretrained:
    """A library model's config may rely on transformers' defaults, or have only the keys of transformers 5."""
    config = model.model_spec.config
    return replace(model, config=model.config | config_for_mlx_lm(config)) if config.library else model


def _check_architecture(model: Pretrained, export_format: str, quant_bits: int | None) -> None:
    config = model.model_spec.config
    model_type = model.config["model_type"]
    if config.tower:
        limit = f"is for text models, and this {model_type} model reads images. Use --format hf or adapter."
    else:
        limit = (
            f"is for the families of Homespun's own decoder, and a library computes this {model_type} model. "
            "Use --format hf or adapter."
        )
    if quant_bits and not config.is_native_text_model:
        raise InputError(f"--quant-bits {limit}")
    if export_format in (*GGUF_FORMATS, "mlx-adapter") and not config.is_native_text_model:
        raise InputError(f"--format {export_format} {limit}")
    if export_format == "mlx" and config.tower:
        raise InputError(f"--format mlx {limit}")
    if export_format in ("mlx", "mlx-adapter") and config.is_native_text_model:
        mlx_lm_config(model.config, config)  # refuses a config that mlx-lm would compute otherwise
        warn_of_longrope(config, export_format)
    if export_format in GGUF_FORMATS:
        find_architecture(model)  # refuses a config that llama.cpp would compute otherwise
    if export_format == "gguf":
        warn_of_differences(model)


def _check_options(export_format: str, dtype: str, quant_bits: int | None) -> None:
    if export_format not in FORMATS:
        raise InputError(f"format cannot be {export_format}. Use one of {', '.join(FORMATS)}.")
    if dtype not in DTYPES:
        raise InputError(f"dtype cannot be {dtype}. Use one of {', '.join(DTYPES)}.")
    if dtype in QUANTIZED_DTYPES and export_format != "gguf":
        raise InputError(f"dtype {dtype} is only for --format gguf.")
    if quant_bits is not None and export_format != "mlx":
        raise InputError("quant_bits is only for --format mlx. For a quantized GGUF file, use --dtype q4_k_m.")
    if quant_bits not in (None, 4, 8):
        raise InputError(f"quant_bits cannot be {quant_bits}. Use 4 or 8.")
    if export_format in ADAPTER_FORMATS and dtype != "float32":
        raise InputError("dtype is only for merged models, and an adapter is always float32. Leave out --dtype.")


def _check_attention(model: Pretrained, export_format: str) -> None:
    config = model.model_spec.config
    if config.pattern:
        raise InputError(
            f"No export format can express this model's attention pattern, `{config.pattern}`. Other tools would run "
            "it as plain causal attention and give wrong results. Use the run with `homespun generate` and `eval`."
        )
    window = config.min_window
    if window is None or window >= config.context or mlx_lm_has_windows(model.config):
        return
    # A window that is at least as long as the rows never hid a token in training.
    # Gemma 2 and Phi-3 have no window in mlx-lm, so there the export is as near to the model as the published one is.
    if export_format == "mlx" and window < model.seq_len and model.config["model_type"] not in ("gemma2", "phi3"):
        raise InputError(
            f"--format {export_format} cannot express this model's sliding window of {window} tokens. "
            "Use --format hf, since transformers can."
        )
    if export_format in ("hf", "mlx", "mlx-adapter"):
        log.warning(
            "transformers honours this model's sliding window. mlx-lm may ignore it, and is then wrong past %d tokens.",
            window,
        )


def _check_adapters(model: Pretrained, export_format: str) -> None:
    if model.base is None:
        raise InputError(f"{model.name} has no adapters, since it is not a LoRA or QLoRA run. Use --format hf.")
    if model.model_spec.config.library:
        _check_mamba_adapters(model)
    *runs, base = model.lineage
    if _windows(model) != _windows(base):
        raise InputError("This run changed the model's sliding window, which an adapter cannot say. Use --format hf.")
    for run, parent in pairwise(runs):
        if run.model_spec.quantized:
            raise InputError(
                f"{run.name} was trained on a quantized merge of {parent.name}, so no adapter on {base.name} gives "
                "the same model. Use --format hf."
            )
    if not (base.path / "config.json").exists():
        log.warning(
            "These adapters belong on the run %s, which other tools cannot load. "
            "Export that run too, and load the adapters onto its export.",
            base.name,
        )
    has_own_template = model.chat and model.tokenizer.template != base.tokenizer.template
    if export_format == "gguf-adapter" and (has_own_template or not model.stops <= base.stops):
        log.warning(
            "This run was trained with a chat template or a stop token that %s does not have, and llama.cpp takes "
            "those from the base. The Modelfile has the run's, for Ollama. For llama.cpp, use --format gguf.",
            base.name,
        )
    if export_format == "mlx-adapter" and has_own_template:
        log.warning(
            "This run was trained with a chat template that %s does not have, and mlx-lm takes the template from "
            "the base. Load the tokenizer from the adapter's folder, or use --format mlx, which carries it.",
            base.name,
        )
    if joined_spec(model).quantized != base.model_spec.quantized:
        log.warning(
            "These adapters were trained on a quantized copy of %s, so they fit the original less well. "
            "--format hf merges them into the copy, which is exact.",
            base.name,
        )


def _check_mamba_adapters(model: Pretrained) -> None:
    """Mamba layers read some matrices without calling their modules. peft refuses to adapt those, or has no effect."""
    lora = joined_spec(model).lora
    assert lora
    unreached = {"dt_proj", "out_proj"} if model.config["model_type"] in PEFT_MAMBA_TYPES else {"dt_proj"}
    adapted = {module.rpartition(".")[2] for module in lora.modules}
    if adapted & unreached:
        raise InputError(
            f"peft cannot apply adapters to {' and '.join(sorted(adapted & unreached))} in this model's Mamba layers. "
            f"Use --format hf, or train with --lora-targets {','.join(sorted(adapted - unreached)) or 'in_proj'}."
        )


def _check_destination(model: Pretrained, path: Path) -> None:
    if Path.cwd().is_relative_to(path.resolve()):  # even an empty one would be swapped for a new folder
        raise InputError(
            f"out_path {path} would replace the current folder. Name a new one, such as {path / 'export'}."
        )
    require_vacant(path)
    for source in model.lineage:
        if path.resolve().is_relative_to(source.path.resolve()):
            raise InputError(
                f"out_path {path} is inside {source.path}, which an export never changes. Name a folder outside it."
            )


def _windows(model: Pretrained) -> list[int | None]:
    return [attention.window for attention in model.model_spec.config.attentions]
