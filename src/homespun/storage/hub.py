"""A local folder, or a Hugging Face repository brought into the local cache."""

import logging
import re
import sys
import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from homespun.errors import InputError
from homespun.storage.disks import free_space

log = logging.getLogger(__name__)

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
VIDEO_PROCESSOR_FILE = "video_preprocessor_config.json"  # only an export needs it
INDEX = "model.safetensors.index.json"
DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    INDEX,
    *TOKENIZER_FILES,
    *PROCESSOR_FILES,
    VIDEO_PROCESSOR_FILE,
)
WEIGHT_FILES = ("model*.safetensors", "config.json")
PATIENCE_SECONDS = 5.0  # for the hub's first answer, where there is another source


def is_hub_id(name: str) -> bool:
    """Whether `name` has the form owner/name, and is neither an existing path nor meant as a run."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return False
    return not Path(name).exists() and not name.startswith("runs/")


def fetch(name: str, files: Sequence[str], needed: str, revision: str | None = None) -> Path:
    """The folder of `name`, holding those of `files` that it has. `needed` is a pattern that must be among them."""
    folder = _download(name, files, revision) if is_hub_id(name) else Path(name).expanduser()
    if not folder.is_dir():
        raise InputError(f"{name} is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-135M.")
    if not any(folder.glob(needed)):
        raise InputError(f"{name} has no {needed}.")
    return folder


def is_snapshot(name: str, revision: str) -> bool:
    """Whether they name one commit of a repository. A branch could move."""
    is_valid = "--" not in name and ".." not in name  # the hub refuses these, and they mean something in its cache
    return is_hub_id(name) and is_valid and bool(re.fullmatch(r"[0-9a-f]{40}", revision))


def cached_snapshot(name: str, revision: str) -> Path | None:
    """The folder of that commit in the hub's cache, if it has a config.json. This uses no network."""
    if not is_snapshot(name, revision):
        return None
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # not a name that the hub allows
        config = try_to_load_from_cache(name, "config.json", revision=revision)
        return Path(config).parent if isinstance(config, str) else None
    return None


def can_download(name: str, revision: str, total_bytes: int) -> bool:
    """Whether there is room for the model, and the hub lets this machine have it. It finds out within seconds."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    answered = threading.Event()

    def ask() -> None:
        with suppress(Exception):  # offline, gated, private or gone. The HTTP client's errors pass through too
            get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision), timeout=PATIENCE_SECONDS)
            answered.set()

    if free_space(Path(constants.HF_HUB_CACHE)) < total_bytes:
        return False
    # The client's time-out does not cover looking up the host's name, which may hang on a network without internet.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    return answered.is_set()


def _download(name: str, files: Sequence[str], revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    # Only the command line turns notices on, and only weights take long enough to need a bar.
    show_progress = log.isEnabledFor(logging.INFO) and sys.stderr.isatty() and files == WEIGHT_FILES
    try:
        with nullcontext() if show_progress else disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=list(files)))
    except errors.GatedRepoError:
        raise InputError(
            f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"{name} is neither a local folder nor a model on the hub. If it is private, run `hf auth login`."
        ) from None
    except Exception as error:  # The HTTP client's errors pass through huggingface_hub.
        if status := _denial(error):
            raise InputError(
                f"{name} is not a local folder, and the hub denies you access to it (HTTP {status}). If it is gated, "
                f"accept its licence at https://huggingface.co/{name}. If it is gated or private, run `hf auth login` "
                "with a token that may read it."
            ) from None
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a local folder, and could not be downloaded from the hub ({reason}). "
            "Check the name and the connection; the same command continues a download."
        ) from None


def _denial(error: BaseException | None) -> int | None:
    """The HTTP status with which the hub denied access, which huggingface_hub may report as a file not in its cache."""
    from huggingface_hub.errors import HfHubHTTPError

    while error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            return error.response.status_code
        error = error.__cause__
    return None
