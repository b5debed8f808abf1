"""`export --push`: uploading an export to the Hugging Face Hub, in one commit."""

import logging
import shlex
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, errors, get_token
from huggingface_hub.utils import disable_progress_bars, validate_repo_id  # type: ignore[attr-defined]

from homespun.errors import HomespunError, InputError
from homespun.exporters.model_card import TAG

log = logging.getLogger(__name__)

FILES_OF_A_NEW_REPOSITORY = {".gitattributes", "README.md"}
# Loaders find these by name. So one that an earlier export left would be read instead of the new files, or with them.
FOUND_BY_LOADERS = ("*.safetensors", "*.safetensors.index.json", "*config.json", "chat_template.*")
LOG_IN = "Run `hf auth login` with a token that may write."


@dataclass(frozen=True)
class Repository:
    name: str  # OWNER/NAME
    public: bool

    def require_writable(self) -> None:
        """Refuse now what the upload would refuse after the export. This changes nothing on the hub."""
        _require_valid_name(self.name)
        if get_token() is None:
            raise InputError(f"--push needs a Hugging Face login. {LOG_IN}")
        try:
            self._require_access(HfApi())
        except InputError:
            raise
        except Exception as error:  # The HTTP client's errors pass through huggingface_hub.
            if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
                raise InputError(f"The hub does not let your token write to {self.name}. {LOG_IN}") from None
            raise InputError(f"--push cannot reach the hub ({_first_line(error)}). Check the connection.") from None

    def upload(self, folder: Path) -> str:
        """Returns the repository's URL."""
        hub = HfApi()
        names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        stale: list[str] = []
        show_progress = log.isEnabledFor(logging.INFO) and sys.stderr.isatty()
        try:
            url = hub.create_repo(self.name, private=not self.public, exist_ok=True)
            existing = hub.model_info(self.name)
            self._require_suitable(existing)  # an export can take long enough for the repository to change
            earlier = sorted(_files(existing) - FILES_OF_A_NEW_REPOSITORY - set(names))
            stale = _stale(earlier, names)
            additions = [CommitOperationAdd(name, folder / name) for name in names]
            with nullcontext() if show_progress else disable_progress_bars():
                hub.create_commit(
                    self.name,
                    [*map(CommitOperationDelete, stale), *additions],
                    commit_message="Upload a Homespun export",
                    parent_commit=existing.sha,
                )
        except InputError as error:
            raise HomespunError(f"{error} Nothing was uploaded, and the export is in {folder}.") from None
        except KeyboardInterrupt:
            log.info("Stopped. %s", self._how_to_go_on(folder, stale))
            raise
        except Exception as error:
            advice = self._how_to_go_on(folder, stale)
            raise HomespunError(f"The upload to {self.name} failed ({_first_line(error)}). {advice}") from None

        if stale:
            log.info(
                "An earlier export's %s would be loaded by mistake, so only the history has them now.", ", ".join(stale)
            )
        if kept := [name for name in earlier if name not in stale]:
            log.warning(
                "%s also holds earlier files, which this export did not replace: %s.", self.name, ", ".join(kept)
            )
        log.info("Uploaded to %s, which is %s.", url, "public" if self.public else "private")
        return str(url)

    def _require_access(self, hub: HfApi) -> None:
        account = hub.whoami()
        try:
            existing = hub.model_info(self.name)
        except errors.RepositoryNotFoundError:
            owner = self.name.partition("/")[0]
            own_names = [account["name"], *(organization["name"] for organization in account.get("orgs", []))]
            token_role = account.get("auth", {}).get("accessToken", {}).get("role")
            # A fine-grained token does not list all of its user's organizations, so then only the upload can tell.
            if token_role != "fineGrained" and owner.lower() not in map(str.lower, own_names):
                raise InputError(
                    f"--push names the owner {owner}, and your login may write as {' or '.join(own_names)}."
                ) from None
            if token_role == "read":
                raise InputError(f"Your Hugging Face token may only read. {LOG_IN}") from None
            return
        hub.auth_check(self.name, write=True)
        self._require_suitable(existing)

    def _require_suitable(self, existing: ModelInfo) -> None:
        """A repository's visibility is never changed, as that would hide or publish its whole history too."""
        if not existing.private and not self.public:
            raise InputError(f"{self.name} exists and is public. Add --public to publish there, or push to a new name.")
        if existing.private and self.public:
            raise InputError(
                f"{self.name} exists and is private. Make it public in its settings on the hub, or leave out --public."
            )
        if _files(existing) - FILES_OF_A_NEW_REPOSITORY and TAG not in (existing.tags or []):
            raise InputError(f"{self.name} holds files that Homespun did not export. Push to a new name.")

    def _how_to_go_on(self, folder: Path, stale: list[str]) -> str:
        command = ["hf", "upload", self.name, str(folder), ".", "--no-private" if self.public else "--private"]
        for name in stale:
            command += ["--delete", name]
        return f"The export is whole. To upload it without exporting again, run: {shlex.join(command)}"


def _require_valid_name(name: str) -> None:
    advice = "Write it as OWNER/NAME, with letters, digits and single hyphens, dots or underscores."
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        raise InputError(f"--push cannot be {name!r}. {advice}") from None
    if "/" not in name:
        raise InputError(f"--push {name} names no owner. {advice}")


def _files(repository: ModelInfo) -> set[str]:
    return {sibling.rfilename for sibling in repository.siblings or []}


def _stale(earlier: list[str], new: list[str]) -> list[str]:
    """A GGUF file is whole by itself, so nothing beside it can be mistaken for a part of it."""
    if not any(name.endswith(".safetensors") for name in new):
        return []
    return [name for name in earlier if "/" not in name and any(fnmatch(name, each) for each in FOUND_BY_LOADERS)]


def _first_line(error: Exception) -> str:
    server_message = getattr(error, "server_message", None)
    return (server_message or str(error)).strip().partition("\n")[0] or type(error).__name__
