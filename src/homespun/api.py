"""The Python twin of each command.

These functions return values and print nothing unless asked. Notices go to the `homespun` logger.
"""

from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from homespun.backends.release import frees_memory
from homespun.charts import draw_runs, require_image_path
from homespun.cluster.topology import find_topology
from homespun.commands.cleaning import Cleaning, clean_up
from homespun.commands.listing import RunList, list_folders
from homespun.commands.plan_table import Table, plan_table
from homespun.commands.planning import Machine, plan_job
from homespun.commands.previewing import Preview, preview_job
from homespun.comparing.comparison import compare_runs
from homespun.comparing.contenders import open_runs
from homespun.comparing.gain import measure_gain
from homespun.comparing.results import Comparison
from homespun.compat.legacy_runs import LegacyRun
from homespun.config_files import read_config, read_settings
from homespun.data.in_memory import DataLike, store_rows
from homespun.data.readers.rows import ReadOptions
from homespun.data.selection import usable_files
from homespun.data.tokenizer import read_special_tokens
from homespun.data.tokenizer_training import train_bpe
from homespun.diagnosis.reports import (
    Report,
    examine_cluster,
    examine_fast_paths,
    examine_machine,
    examine_runs,
    review_roofline,
)
from homespun.display.terminal import print_notice, printing_notices
from homespun.errors import InputError
from homespun.exporters.report import ExportPath
from homespun.hardware.devices import find_device, find_device_in_subprocess
from homespun.inference.generator import open_generator
from homespun.inference.loaded_model import LoadedModel
from homespun.inference.sampler import Sampler
from homespun.loading.sources import open_model
from homespun.planning.budget import local_devices, single_device
from homespun.planning.plan import Plan
from homespun.rewards.functions import open_reward
from homespun.runs.folder import RUNS, RunFolder
from homespun.runs.metrics import read_metrics
from homespun.runs.traces import trace_of
from homespun.scoring.evaluation import TaskScores, evaluate_data, evaluate_tasks
from homespun.scoring.perplexity import Scores
from homespun.settings.requests import PlanRequest, PreviewRequest, SweepRequest, TrainRequest
from homespun.settings.signatures import show_settings, takes
from homespun.storage.cache_use import using_cache
from homespun.storage.files import new_folder, require_vacant
from homespun.training.launch import Trained, Training, join_training, run_training, summary
from homespun.training.lr_finder import Sweep, find_rate
from homespun.training.resolve import run_name

if TYPE_CHECKING:
    from homespun.serving.server import Server

PathLike = str | Path
RunLike = PathLike | Trained  # a name, a folder, or what `train` returned
OffloadSetting = Literal["auto", "on", "off"]
OnRecord = Callable[[dict[str, Any]], None]

DEFAULT_VOCAB_SIZE = 8192  # that of the small presets
HUB_TOKENS_PER_ENTRY = 1000  # of the vocabulary: about the sample that training a BPE takes


def _locate(run: RunLike) -> PathLike:
    return run.path if isinstance(run, Trained) else run


@takes(TrainRequest)
@frees_memory
def train(
    *,
    progress: bool = False,
    on_record: OnRecord | None = None,
    on_join_line: Callable[[str], None] | None = None,
    **settings: Any,
) -> Trained:
    """Train a model to the end, resuming the run of this name if there is one.

    Ctrl-C, or interrupting a notebook's kernel, saves the run. The same call then continues it.
    """
    with printing_notices() if progress else nullcontext():
        given = read_settings(settings)
        if on_join_line and not given.machines:
            raise InputError("on_join_line goes with machines, without which there is no line.")
        return _follow(run_training(given, on_join_line or print_notice), progress, on_record)


@frees_memory
def join(
    address: str,
    code: str | None = None,
    *,
    device: str | Sequence[str] | None = None,
    name: str | None = None,
    memory_limit: str | int | None = None,
    precision: str | None = None,
    micro_batch: int | None = None,
    recompute: str | int | None = None,
    offload: OffloadSetting | None = None,
    compile: Literal["auto", "on", "off"] | None = None,
    attention_block: int | None = None,
    image_cache: str | int | None = None,
    profile: bool = False,
    force: bool = False,
    trust_remote_code: bool = False,
    progress: bool = False,
    on_record: OnRecord | None = None,
) -> Trained:
    """Help to train the run that another machine has started with `machines`, and return this machine's copy of it.

    `address` and `code` are those that it printed, and `code` defaults to $HOMESPUN_CODE. The other arguments are as in
    `train`, and hold for this machine only.
    """
    own = {
        "device": device,
        "name": name,
        "memory_limit": memory_limit,
        "precision": precision,
        "micro_batch": micro_batch,
        "recompute": recompute,
        "offload": offload,
        "compile": compile,
        "attention_block": attention_block,
        "image_cache": image_cache,
        "profile": profile,
        "force": force,
        "trust_remote_code": trust_remote_code,
    }
    with printing_notices() if progress else nullcontext():
        return _follow(join_training(read_settings(own), address, code), progress, on_record)


def _follow(events: Training, progress: bool, on_record: OnRecord | None) -> Trained:
    from homespun.display.progress import ProgressDisplay  # the rich package would slow every other command's start

    # Closing the generator unlocks the run folder at once, even if `on_record` raises.
    with closing(events), ProgressDisplay() as display:
        while True:
            try:
                event = next(events)
            except StopIteration as end:
                folder: RunFolder = end.value
                break
            if progress:
                display.update(event)
            if on_record:
                on_record(dict(event.record))
    review_roofline(trace_of(folder.path.name, read_metrics(folder.health)))
    return summary(folder)


@overload
def plan(
    *,
    table: Literal[True],
    hardware: str | None = None,
    link: str | None = None,
    ram: str | int | None = None,
    **settings: Any,
) -> Table: ...
@overload
@takes(PlanRequest)
def plan(
    *, hardware: str | None = None, link: str | None = None, ram: str | int | None = None, **settings: Any
) -> Plan: ...
@using_cache()
def plan(
    *,
    hardware: str | None = None,
    link: str | None = None,
    ram: str | int | None = None,
    table: bool = False,
    **settings: Any,
) -> Plan | Table:
    """Whether the run fits, how it would be computed and how long it would take. Loads no weights.

    With `table`, a plan for each of several typical models and each method of fine-tuning.
    """
    given = read_settings(settings, planning=True, hardware=hardware)
    machine = Machine(hardware, link, ram)
    return plan_table(given, machine) if table else plan_job(given, machine)


show_settings(plan, PlanRequest)  # a decorator would hide the overloads from type checkers


@takes(PreviewRequest)
@using_cache()
def preview(*, examples: int = 20, **settings: Any) -> Preview:
    """The first examples as they would be trained on, and what became of every row."""
    if examples < 0:
        raise InputError(f"examples cannot be {examples}: it should be 0 or more.")
    return preview_job(read_settings(settings), examples)


@takes(SweepRequest)
@frees_memory
def find_lr(*, out_path: PathLike | None = None, **settings: Any) -> Sweep:
    """Sweep the learning rate, plot the loss against it and suggest one. No run is made or changed."""
    given = read_settings(settings)
    return find_rate(given, require_image_path(Path(out_path or RUNS / f"{run_name(given)}-lr.png")))


def doctor(
    *runs: RunLike,
    hosts: str | Sequence[str] | None = None,
    host_index: int | None = None,
    device: str | None = None,
    peer_timeout: float | None = None,
    selftest: bool = False,
) -> Report:
    """Findings on this machine, on a run or another trainer's log, on what differs between two, or on a cluster.

    With `selftest`, the report's `checks` compare each fast path of `device` with plain operators.
    """
    settings = read_settings({"hosts": hosts, "host_index": host_index, "device": device, "peer_timeout": peer_timeout})
    if selftest:
        if runs or settings.model_fields_set - {"device"} or "," in settings.device:
            raise InputError("selftest checks one device of this machine. It takes --device, and no run or hosts.")
        return examine_fast_paths(find_device(settings.device))
    if not settings.model_fields_set:
        return examine_runs([_locate(run) for run in runs]) if runs else examine_machine()
    if runs:
        raise InputError("hosts, host_index, device and peer_timeout are for testing a cluster, without a run.")
    topology = find_topology(settings)
    return examine_cluster(topology, local_devices(settings, topology), settings.peer_timeout)


def load(
    run: RunLike,
    *,
    system: str | None = None,
    chat: bool | None = None,
    thinking: bool | None = None,
    checkpoint: str | int = "last",
    device: str = "auto",
    precision: str = "auto",
    memory_limit: str | int | None = None,
    offload: OffloadSetting = "auto",
    trust_remote_code: bool = False,
    images: bool = False,
) -> LoadedModel:
    """Load a run, a model folder or a hub id once, to `generate` or `stream` from it many times.

    `images` says that prompts will have images, which saves loading a multimodal model again, with its vision tower.
    """
    generator = open_generator(
        _locate(run),
        checkpoint,
        device,
        precision,
        chat,
        system,
        trust_remote_code,
        thinking,
        images,
        memory_limit,
        offload,
    )
    return LoadedModel(generator)


@frees_memory
def generate(
    run: RunLike,
    prompt: str | Sequence[dict[str, Any]] = "",
    *,
    image: PathLike | Sequence[PathLike] = (),
    system: str | None = None,
    chat: bool | None = None,
    thinking: bool | None = None,
    max_tokens: int = Sampler.max_tokens,
    temperature: float = Sampler.temperature,
    top_p: float = Sampler.top_p,
    top_k: int = Sampler.top_k,
    min_p: float = Sampler.min_p,
    repetition_penalty: float = Sampler.repetition_penalty,
    seed: int | None = None,
    stop: str | Sequence[str] = (),
    checkpoint: str | int = "last",
    device: str = "auto",
    precision: str = "auto",
    memory_limit: str | int | None = None,
    offload: OffloadSetting = "auto",
    trust_remote_code: bool = False,
) -> str:
    """The continuation of a text, or a chat model's answer to a message or to a list of messages."""
    # Building the sampler first refuses a bad option before the model is loaded.
    sampler = Sampler(
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
    )
    model = load(
        run,
        system=system,
        chat=chat,
        thinking=thinking,
        checkpoint=checkpoint,
        device=device,
        precision=precision,
        memory_limit=memory_limit,
        offload=offload,
        trust_remote_code=trust_remote_code,
        images=bool(image),
    )
    return "".join(model.stream(prompt, image=image, **asdict(sampler)))


def serve(
    run: RunLike | Sequence[RunLike] | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    memory_limit: str | int | None = None,
    offload: OffloadSetting = "auto",
    trust_remote_code: bool = False,
) -> "Server":
    """Serve the page and the OpenAI API in the background. The result has a `url`, a `wait()` and a `close()`.

    It offers every run under runs/, or else the runs and models in `run`, of which the first is loaded at once. Their
    bases are offered too. `api_key` defaults to $HOMESPUN_API_KEY, and any `host` but loopback needs one.
    """
    from homespun.serving.pool import Placement  # the server would slow every other command's start
    from homespun.serving.server import start_server

    # A bad setting is refused now, and not at the first request, when a model is loaded.
    settings = read_settings(
        {"device": device, "precision": precision, "memory_limit": memory_limit, "offload": offload}
    )
    if settings.device != "auto":
        find_device_in_subprocess(settings.device)  # so that a server without models holds nothing on a GPU
    runs = [run] if isinstance(run, RunLike) else run
    if runs is not None and (not runs or "" in runs):
        raise InputError("run is empty. Name what to serve, or leave it out to serve every run.")
    placement = Placement(device, precision, memory_limit, offload, trust_remote_code)
    return start_server([_locate(each) for each in runs or ()], host, port, api_key, placement)


@frees_memory
def eval(
    run: RunLike,
    data: DataLike = (),
    *,
    tasks: str | Sequence[str] = (),
    shots: int | None = None,
    max_rows: int | None = None,
    seq_len: int | None = None,
    columns: str | dict[str, str] | None = None,
    skip_bad_rows: bool = False,
    parse_special_tokens: bool | None = None,
    checkpoint: str | int = "last",
    device: str = "auto",
    precision: str = "auto",
    memory_limit: str | int | None = None,
    offload: OffloadSetting = "auto",
    trust_remote_code: bool = False,
) -> Scores | TaskScores:
    """Loss, perplexity and bits per byte over a text or the answers in chats; `acc` and `acc_norm` too over
    multiple-choice questions; or the metrics of lm-eval's tasks."""
    reading = {"data": data, "max_rows": max_rows, "columns": columns, "skip_bad_rows": skip_bad_rows}
    placement = {"device": device, "precision": precision, "memory_limit": memory_limit, "offload": offload}
    settings = read_settings(reading | placement | {"seq_len": seq_len})
    entries = [tasks] if isinstance(tasks, str) else tasks
    names = [name.strip() for entry in entries for name in entry.split(",")]
    if bool(settings.data) == bool(names):
        raise InputError("eval needs --data or --tasks, and not both.")
    if shots is not None and not names:
        raise InputError("shots goes with --tasks, and would have no effect with --data.")
    if names and (columns or skip_bad_rows):
        raise InputError("columns and skip_bad_rows go with --data, and would have no effect with --tasks.")
    if names and parse_special_tokens is not None:
        raise InputError("parse_special_tokens goes with --data, and would have no effect with --tasks.")

    model = open_model(_locate(run), checkpoint, trust_remote_code)
    settings = settings.replace(seq_len=settings.seq_len or model.seq_len)
    if names:
        return evaluate_tasks(model, settings, names, shots)

    # Unless told otherwise, the data is read as the run read its own.
    folder = RunFolder.find(_locate(run))
    trained_with = folder.manifest().settings if folder else {}
    if parse_special_tokens is None:
        parse_special_tokens = trained_with.get("parse_special_tokens", False)
    settings = settings.replace(parse_special_tokens=parse_special_tokens)
    return evaluate_data(model, settings, run_columns=trained_with.get("columns", ()) if columns is None else ())


@frees_memory
def compare(
    *runs: RunLike,
    data: DataLike = (),
    metric: str | Callable[..., Any] | None = None,
    columns: str | dict[str, str] | None = None,
    max_rows: int | None = None,
    max_tokens: int | None = None,
    general_text: DataLike = (),
    out_path: PathLike | None = None,
    skip_bad_rows: bool = False,
    checkpoint: str | int = "last",
    device: str = "auto",
    precision: str = "auto",
    memory_limit: str | int | None = None,
    offload: OffloadSetting = "auto",
    trust_remote_code: bool = False,
) -> Comparison:
    """Score each run's answers to held-out rows beside its base's, and test whether the difference is more than noise.

    `data` defaults to the rows that the first run held out. `metric` is exact, contains, number, json, FILE.py:NAME or
    a function with TRL's reward signature, and by default is chosen from the reference answers. All the answers are
    written to `out_path`, or to answers.jsonl in the first run's folder.
    """
    reading = {"data": data, "max_rows": max_rows, "columns": columns, "skip_bad_rows": skip_bad_rows}
    placement = {"device": device, "precision": precision, "memory_limit": memory_limit, "offload": offload}
    settings = read_settings(reading | placement)
    if max_tokens is not None:
        Sampler(max_tokens=max_tokens)  # it refuses a bad value before a model is loaded
    reward = None if metric is None else open_reward(metric, "metric")
    contenders = open_runs([_locate(run) for run in runs], checkpoint, trust_remote_code)
    general_files = read_settings({"data": store_rows(general_text, "general_text")}).data
    return compare_runs(contenders, settings, reward, max_tokens, general_files, out_path)


def plot(*runs: RunLike, out_path: PathLike | None = None) -> Path:
    """Draw the runs' losses. One run's plot goes in its folder by default, and any other in runs/."""
    if not runs:
        raise InputError("plot needs at least one run.")
    folders = [RunFolder.find(run) or LegacyRun.find(run) or RunFolder.named(run) for run in map(_locate, runs)]
    first = folders[0]
    if len(folders) > 1:
        default_path = RUNS / "comparison.png"
    elif isinstance(first, RunFolder):
        default_path = first.loss_plot
    else:  # another tool's folder, which is never written to
        default_path = RUNS / f"{first.path.resolve().name}.png"
    path = require_image_path(Path(out_path or default_path))
    draw_runs(folders, path)
    return path


@frees_memory
def list_runs() -> RunList:
    """The runs under runs/, by name, each with its state, base, step, best validation loss and size."""
    return list_folders()


def clean(*runs: RunLike, yes: bool = False) -> Cleaning:
    """Find the moved-aside runs, spare checkpoints and unused caches. With `yes`, remove them.

    With `runs`, only those runs and their moved-aside copies are cleaned, and the cache is left alone.
    """
    if not isinstance(yes, bool):  # the text "no" would count as true
        raise InputError(f"yes should be True or False, not {yes!r}.")
    return clean_up([_locate(run) for run in runs], yes)


def export(
    run: RunLike,
    out_path: PathLike,
    *,
    format: Literal["hf", "mlx", "gguf", "adapter", "mlx-adapter", "gguf-adapter"] = "hf",
    dtype: str | None = None,
    quant_bits: int | None = None,
    checkpoint: str | int = "last",
    device: str = "auto",
    memory_limit: str | int | None = None,
    offload: OffloadSetting = "auto",
    trust_remote_code: bool = False,
    push: str | None = None,
    public: bool = False,
) -> ExportPath:
    """Write a merged model or an adapter, checked against the trained model. `out_path` must be new or empty.

    The result is that `Path`, which also has `bits_per_weight`, `gain` and `url`.
    """
    from homespun.exporters.upload import Repository
    from homespun.exporters.writer import write_export  # the gguf package would slow every other command's start

    if public and push is None:
        raise InputError("--public is for --push, which is not given.")
    repository = Repository(push, public) if push is not None else None
    if repository:
        repository.require_writable()
    run = _locate(run)
    path = Path(out_path).expanduser()
    folder = RunFolder.find(run)
    model = open_model(run, checkpoint, trust_remote_code)
    if folder and not memory_limit:
        memory_limit = model.offload_limit or folder.manifest().settings["memory_limit"]
    settings = read_settings({"device": device, "memory_limit": memory_limit, "offload": offload})
    target = single_device(settings.device, model.model_spec, settings)
    exported = write_export(model, path, format, dtype, quant_bits, target, settings.offload, measure_gain)
    if repository:
        exported.url = repository.upload(path)
    return exported


@using_cache()
def tokenizer(
    *,
    data: DataLike | None = None,
    vocab_size: int | None = None,
    out_path: PathLike | None = None,
    special_tokens: str | dict[str, str] | None = None,
    skip_bad_rows: bool | None = None,
    config: PathLike | None = None,
) -> Path:
    """Train a byte-level BPE. `config` is a settings file, which may also hold `out_path`."""
    from_file = read_config(Path(config)) if config else {}
    out_path_in_file = from_file.pop("out_path", None)
    flags = {"data": data, "vocab_size": vocab_size, "special_tokens": special_tokens, "skip_bad_rows": skip_bad_rows}
    settings = read_settings(from_file | {key: value for key, value in flags.items() if value is not None})
    if not settings.data:
        raise InputError("tokenizer needs --data, or a --config that has it.")
    path = Path(out_path or out_path_in_file or "tokenizer").expanduser()
    require_vacant(path)
    if Path.cwd() == path.resolve():  # even an empty one would be swapped for a new folder
        raise InputError(f"out_path {path} would replace the current folder. Name a new one.")

    size = settings.vocab_size or DEFAULT_VOCAB_SIZE
    files = usable_files(settings.data, ReadOptions.of(settings), tokens=HUB_TOKENS_PER_ENTRY * size)
    trained = train_bpe(files, size, ReadOptions.of(settings), read_special_tokens(settings.special_tokens))
    with new_folder(path.resolve()) as folder:
        trained.save(folder)
    return path
