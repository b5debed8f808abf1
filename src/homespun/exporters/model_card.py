"""The model card, README.md: what was trained, with which settings, and to what result."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import yaml

from homespun.exporters.report import ExportPath
from homespun.loading.pretrained import Pretrained
from homespun.runs.folder import RunFolder
from homespun.runs.measures import measures_in, scores_of
from homespun.runs.metrics import Record, read_metrics
from homespun.settings.schema import PER_COMMAND_SETTINGS, PLACEMENT_SETTINGS, REPORTING_SETTINGS
from homespun.storage import hub
from homespun.storage.files import write_text
from homespun.units import number
from homespun.version import __version__

TAG = "homespun"  # by which `--push` recognizes a repository that it may write to again
# The Hub's name for the library that loads each format.
LIBRARY_NAMES = {
    "hf": "transformers",
    "mlx": "mlx",
    "gguf": "gguf",
    "adapter": "peft",
    "mlx-adapter": "mlx",
    "gguf-adapter": "gguf",
}
USAGE = {
    "gguf": "To use it in Ollama, run `ollama create NAME -f Modelfile` in this folder.",
    "gguf-adapter": (
        "It needs a GGUF file of its base. Put that in this folder as `base.gguf`, and run "
        "`llama-cli -m base.gguf --lora adapter.gguf` or `ollama create NAME -f Modelfile`."
    ),
}
# These say where and how a run was carried out. They do not change what it learned.
OMITTED_SETTINGS = (*PLACEMENT_SETTINGS, *REPORTING_SETTINGS, *PER_COMMAND_SETTINGS, "peer_timeout")


def write_model_card(model: Pretrained, folder: Path, export_format: str, storage: str, report: ExportPath) -> None:
    run = RunFolder.find(model.path)
    config = model.model_spec.config
    title = model.path.name if run else Path(model.name).name
    summary = (
        f"A {model.config['model_type']} model of {number(model.model_spec.parameters)} parameters, "
        f"with {config.num_layers} layers of width {config.width}. "
        f"Exported by Homespun {__version__} in the {export_format} format, with weights in {storage}."
    )
    if report.bits_per_weight:
        summary += f" The file has {report.bits_per_weight:.2f} bits per weight."
    sections = [_front_matter(model, run, export_format), f"# {_escape_markdown(title)}", summary]
    if export_format in USAGE:
        sections.append(USAGE[export_format])
    if run:
        sections += ["## Results", _results_table(run, step=int(model.version or 0))]
        if report.gain and report.gain.measure:  # the reason why it was not measured may name local files
            sections += ["## Quantization", report.gain.summary]
        sections += ["## Settings", _settings_block(run)]
    write_text(folder / "README.md", "\n\n".join(sections) + "\n")


def _front_matter(model: Pretrained, run: RunFolder | None, export_format: str) -> str:
    """The metadata that the Hugging Face Hub reads."""
    metadata = {
        "library_name": LIBRARY_NAMES[export_format],
        "pipeline_tag": "image-text-to-text" if model.model_spec.config.tower else "text-generation",
        "tags": [TAG],
    }
    base_name = model.name
    if model.base:
        base_name = model.lineage[-1].name
    elif run:
        base = run.manifest().base
        base_name = base["name"] if base else ""
    if hub.is_hub_id(base_name):
        metadata["base_model"] = base_name
        if run:
            metadata["base_model_relation"] = "adapter" if export_format.endswith("adapter") else "finetune"
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---"


def _results_table(run: RunFolder, step: int) -> str:
    """The results at the exported step, which need not be the run's last."""
    tokens = 0
    results: list[str] = []
    for record in read_metrics(run.metrics):
        if record["step"] <= step:
            tokens += record.get("tokens", 0)
        if record["step"] == step:
            results += _result_rows(record)
    rows = ["| | |", "|---|--:|", f"| Steps | {step:,} |", f"| Tokens | {tokens:,} |"]
    if lineage := run.manifest().parent:
        rows.append(f"| Earlier steps, of the runs that it continues | {lineage.steps:,} |")
    return "\n".join(rows + results)


def _result_rows(record: Record) -> Iterator[str]:
    """Of a step only the leading numbers are given, since they are of one batch."""
    scores = scores_of(record)
    for name, measure in measures_in(scores).items():
        label = _escape_markdown(measure.label)
        if "val_loss" in record:
            yield f"| Validation {label} | {scores[name]:.4f} |"
        elif measure.leads:
            yield f"| Training {label}, last step | {scores[name]:.4f} |"


def _settings_block(run: RunFolder) -> str:
    settings = {
        key: _without_folders(value)
        for key, value in run.manifest().settings.items()
        if key not in OMITTED_SETTINGS and value not in (None, [])
    }
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    return textwrap.indent(text, "    ").rstrip()  # an indented code block


def _without_folders(value: object) -> object:
    """A model card gets published, so an absolute path keeps only its last name."""
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if isinstance(value, str) and Path(value).is_absolute():
        return Path(value).name
    return value


def _escape_markdown(text: str) -> str:
    return re.sub(r"([^\w\s.,()-])", r"\\\1", text)
