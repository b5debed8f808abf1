"""The Python twin of each command. These return values and print nothing; notices go to the `homespun` logger."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

from homespun.backends.engine import Engine, Tactics, open_engine
from homespun.charts import draw_runs
from homespun.data.bpe import train_bpe
from homespun.data.sources import find_files
from homespun.data.text import open_text
from homespun.errors import InputError
from homespun.exporters.folder import write_model_folder
from homespun.files import new_folder, require_vacant
from homespun.machine.devices import find_device
from homespun.planning.plans import Plan
from homespun.planning.tactics import choose_precision
from homespun.runs.folder import RUNS, RunFolder
from homespun.runs.models import Model, open_model
from homespun.sampling import Sampler, as_text, prompt_tokens
from homespun.scoring import Scores, score_data
from homespun.settings.reading import read_settings, read_yaml
from homespun.settings.schema import PlanRequest, Request
from homespun.training.job import run_name
from homespun.training.preflight import plan_job
from homespun.training.run import Trained, run_training, summary

P = ParamSpec("P")
R = TypeVar("R")
Place = str | Path


def _takes(schema: Callable[P, object]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """Give type checkers the schema's fields as a function's keywords, without declaring them a second time."""
    return lambda function: function


@_takes(Request)
def train(**settings: Any) -> Trained:
    """Train a model to the end, resuming the run of this name if there is one."""
    given = read_settings(settings)
    for _ in run_training(given):
        pass
    return summary(RunFolder(RUNS / run_name(given)))


@_takes(PlanRequest)
def plan(*, hardware: str | None = None, **settings: Any) -> Plan:
    """Whether the run fits, how it would be computed and how long it would take. Loads no weights."""
    return plan_job(read_settings(settings), hardware)


def generate(
    run: Place,
    prompt: str = "",
    *,
    max_tokens: int = Sampler.max_tokens,
    temperature: float = Sampler.temperature,
    top_p: float = Sampler.top_p,
    top_k: int = Sampler.top_k,
    min_p: float = Sampler.min_p,
    repetition_penalty: float = Sampler.repetition_penalty,
    seed: int | None = None,
    checkpoint: str | int = "last",
    device: str = "auto",
    precision: str = "auto",
) -> str:
    """The continuation of `prompt`, without the prompt."""
    sampler = Sampler(max_tokens, temperature, top_p, top_k, min_p, repetition_penalty, seed)
    return "".join(stream_text(open_model(run, checkpoint), prompt, sampler, device, precision))


def stream_text(model: Model, prompt: str, sampler: Sampler, device: str, precision: str) -> Iterator[str]:
    ids = prompt_tokens(model.vocabulary, prompt)
    tokens = sampler.tokens(load_engine(model, device, precision), ids, model.stops, model.vocabulary.size)
    return as_text(model.vocabulary, tokens, ids)


def eval(
    run: Place,
    data: Place | Sequence[Place],
    *,
    seq_len: int | None = None,
    skip_bad_rows: bool = False,
    checkpoint: str | int = "last",
    device: str = "auto",
    precision: str = "auto",
) -> Scores:
    """Loss, perplexity and bits per byte over all of `data`."""
    settings = read_settings({"data": data, "seq_len": seq_len})
    files = find_files(settings.data)
    if not files:
        raise InputError("eval needs --data.")
    model = open_model(run, checkpoint)
    text = open_text(files, model.vocabulary, seq_len or model.seq_len, skip_bad_rows)
    return score_data(load_engine(model, device, precision), text)


def plot(*runs: Place, out_path: Place | None = None) -> Path:
    """Draw the runs' losses. One run's picture goes in its folder by default, and that of several in runs/."""
    if not runs:
        raise InputError("plot needs at least one run.")
    folders = [RunFolder.named(run) for run in runs]
    path = Path(out_path) if out_path else folders[0].picture if len(runs) == 1 else RUNS / "comparison.png"
    draw_runs(folders, path)
    return path


def export(run: Place, out_path: Place, *, format: Literal["hf", "mlx"] = "hf", checkpoint: str | int = "last") -> Path:
    """Write a model folder. `out_path` must be new or empty."""
    if format not in ("hf", "mlx"):
        raise InputError(f"format cannot be {format!r}. Use hf or mlx.")
    path = Path(out_path).expanduser()
    require_vacant(path)
    model = open_model(run, checkpoint)
    if path.resolve().is_relative_to(model.path.resolve()):
        raise InputError(
            f"out_path {path} is inside {model.path}, which an export never changes. Name a folder outside it."
        )
    with new_folder(path.resolve()) as folder:
        write_model_folder(model, folder)
    return path


def tokenizer(
    *,
    data: Place | Sequence[Place] | None = None,
    vocab_size: int | None = None,
    out_path: Place | None = None,
    skip_bad_rows: bool | None = None,
    config: Place | None = None,
) -> Path:
    """Train a byte-level BPE. `config` is a settings file, which may also hold `out_path`."""
    from_file = read_yaml(Path(config)) if config else {}
    in_file = from_file.pop("out_path", None)
    flags = {"data": data, "vocab_size": vocab_size, "skip_bad_rows": skip_bad_rows}
    settings = read_settings(from_file | {key: value for key, value in flags.items() if value is not None})
    if not settings.data:
        raise InputError("tokenizer needs --data, or a --config that has it.")
    path = Path(out_path or in_file or "tokenizer").expanduser()
    require_vacant(path)
    vocabulary = train_bpe(find_files(settings.data), settings.vocab_size or 8192, settings.skip_bad_rows)
    with new_folder(path.resolve()) as folder:
        vocabulary.save(folder)
    return path


def load_engine(model: Model, device: str, precision: str) -> Engine:
    settings = read_settings({"device": device, "precision": precision})
    found = find_device(settings.device)
    # Scoring and sampling are short, so on a CPU they keep float32's accuracy.
    asked = "float32" if precision == "auto" and found.kind == "cpu" else precision
    tactics = Tactics(choose_precision(asked, found, model.network.shape.width), max(1, 1024 // model.seq_len))
    engine = open_engine(found, model.network, tactics)
    engine.load(model.tensors())
    return engine
