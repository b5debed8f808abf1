"""Giving another machine a base model or a teacher, so that it opens the very model that this one did."""

import json
import logging
from pathlib import Path

from homespun.cluster.transfer import Offer, Source, differing_files
from homespun.errors import InputError
from homespun.loading.model_folder import weight_files
from homespun.loading.pretrained import Pretrained
from homespun.loading.shared_models import CODE_FOLDER, LEGACY_TOKENIZER, Layout, SharedModel
from homespun.loading.sources import as_configured, open_received
from homespun.loading.stored_tensors import StoredTensors
from homespun.loading.towers import RunWithTower
from homespun.model.attention_code import trust
from homespun.model.config import LIBRARY
from homespun.model.hf_info import CAUSAL_LM, CODE, TOWER
from homespun.runs.checkpoints import STATE, WEIGHTS
from homespun.runs.folder import RunFolder
from homespun.storage import hub
from homespun.storage.shared_files import Listing
from homespun.units import size

log = logging.getLogger(__name__)

Files = dict[str, Path | bytes]

TOKENIZER_NAMES = ("tokenizer.json", "tokenizer_config.json")  # What `Tokenizer.save` writes.
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".pyc")


def share_model(model: Pretrained, offer: Offer) -> SharedModel:
    """Offer the files that it takes to open the model, and no others. A hub model's weights are downloaded for this."""
    layout: Layout
    if isinstance(model.weights, StoredTensors):
        layout, files = "folder", _folder_files(model)
    elif model.version:
        layout, files = "run", _run_files(model, step=int(model.version))
    else:
        layout, files = "legacy run", _legacy_run_files(model)

    shared_files = offer.add(files)  # This hashes the weights, and says so. The key then finds their digests.
    origin = model.weights.origin if isinstance(model.weights, RunWithTower) else model.base
    return SharedModel(
        name=model.name,
        version=model.version,
        key=model.key,
        chat=model.chat,
        layout=layout,
        files=shared_files,
        switches=[key for key in (TOWER, LIBRARY, CAUSAL_LM) if model.config.get(key)],
        own_code=_code_of(model),
        origin=share_model(origin, offer) if origin else None,
    )


def fetch_model(shared: SharedModel, source: Source, trusted: bool) -> None:
    """Bring the model and those that it builds on to this machine: from the hub if that can be, or else from `source`.

    `trusted` is this machine's own --trust-remote-code.
    """
    _require_trust(shared.code, trusted)
    for model in shared.lineage:
        listing = source.listing(model.files, model.name)
        _require_trust([f"{name} of {model.name}" for name in listing if name.lower().endswith(".py")], trusted)
        if any(name.lower().endswith(PICKLE_SUFFIXES) for name in listing):
            raise InputError(f"The other machine offers a pickle as a part of {model.name}. Homespun loads none.")
        if model.files.find() or not _fetch_from_hub(model, listing):
            source.fetch(model.files, model.name)

    open_shared(shared, trusted)  # This checks it, before any run can find it by its note.
    for model in shared.lineage:
        if model.files.find():
            model.remember()


def open_shared(shared: SharedModel, trusted: bool) -> Pretrained:
    """The model that `fetch_model` has brought. This needs no network."""
    _require_trust(shared.code, trusted)
    model = as_configured(open_received(shared, trusted), dict.fromkeys(shared.switches, True), trusted)

    # What counts is what the files hold, and not what was announced or what this machine has trusted before.
    for each in model.lineage:
        _require_trust(_code_of(each), trusted)
        if each.model_spec.config.pattern and each.model_spec.config.pattern.code:
            trust(each.model_spec.config.pattern.code)
    if model.key != shared.key:
        raise InputError(f"The weights that were received for {shared.name} are not those of the run. Join it again.")
    return model


def _fetch_from_hub(model: SharedModel, listing: Listing) -> bool:
    """Whether the hub's cache now holds the same files as the other machine."""
    if not (model.layout == "folder" and model.version and hub.is_snapshot(model.name, model.version)):
        return False
    folder = model.hub_snapshot()
    if folder is None or not all((folder / name).is_file() for name in listing):
        folder = _download(model, model.version)
    if folder is None:
        log.info("This machine cannot get %s from the hub, so it takes the other machine's copy.", model.name)
        return False
    if differing_files(folder, listing, model.name) or _description_files(folder).keys() - listing.keys():
        log.warning("%s differs between the two machines, so this one takes the other's copy.", model.name)
        return False
    return True


def _download(model: SharedModel, revision: str) -> Path | None:
    if not hub.can_download(model.name, revision, model.files.total_bytes):
        return None
    log.info("Downloading %s from the hub: %s", model.name, size(model.files.total_bytes))
    code = ("*.py",) if model.own_code else ()
    try:
        hub.fetch(model.name, (*hub.DESCRIPTION_FILES, *code), "config.json", revision)
        return hub.fetch(model.name, hub.WEIGHT_FILES, "config.json", revision)
    except InputError:  # The connection broke, or the weights lie on a host that this machine cannot reach.
        return None


def _folder_files(model: Pretrained) -> Files:
    weights = {name: model.path / name for name in weight_files(model.path)}
    return {**_description_files(model.path), **weights, **_code_files(model)}


def _description_files(folder: Path) -> Files:
    paths = (path for pattern in hub.DESCRIPTION_FILES for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}


def _run_files(model: Pretrained, step: int) -> Files:
    run = RunFolder(model.path)
    checkpoint = run.checkpoints.path(step)
    return {
        # The records are read now, since that run may still be training, and would then write them again.
        "run.json": (run.path / "run.json").read_bytes(),
        f"checkpoints/{checkpoint.name}/{STATE}": (checkpoint / STATE).read_bytes(),
        f"checkpoints/{checkpoint.name}/{WEIGHTS}": checkpoint / WEIGHTS,
        **{f"tokenizer/{name}": run.path / "tokenizer" / name for name in TOKENIZER_NAMES},
        **{f"{CODE_FOLDER}/{name}": file for name, file in _code_files(model).items()},
    }


def _legacy_run_files(model: Pretrained) -> Files:
    """Its tokenizer may be anywhere on this machine, or in no file at all, so it is sent as it was opened."""
    [weights] = set(model.weights.paths.values())
    return {
        "config.yaml": model.path / "config.yaml",
        f"checkpoints/{weights.name}": weights,
        LEGACY_TOKENIZER: model.tokenizer.definition.encode(),
        "tokenizer/tokenizer_config.json": json.dumps(model.tokenizer.config, sort_keys=True).encode(),
    }


def _code_files(model: Pretrained) -> Files:
    """transformers finds the classes through the config beside them."""
    if CODE not in model.config:
        return {}
    folder = Path(model.config[CODE])
    return {path.name: path for path in (*folder.glob("*.py"), folder / "config.json")}


def _code_of(model: Pretrained) -> list[str]:
    names = sorted(name for name in _code_files(model) if name.endswith(".py"))
    pattern = model.model_spec.config.pattern
    if pattern and pattern.code:
        names.append("the attention code")
    return [f"{name} of {model.name}" for name in names]


def _require_trust(code: list[str], trusted: bool) -> None:
    if code and not trusted:
        raise InputError(
            f"This run needs Python code from the other machine: {', '.join(code)}. "
            "To run that here, join with --trust-remote-code."
        )
