"""Finding out what chats hold besides text, so that a multimodal model loads its vision tower only for images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from homespun.data.formats import read_chat
from homespun.data.messages import HAS_MEDIA
from homespun.data.preferences import preferred_fields
from homespun.data.readers.files import content_key
from homespun.data.readers.rows import ReadOptions, RowStats, read_rows
from homespun.data.stored_rows import place
from homespun.data.unusable import UnusableRow
from homespun.errors import InputError
from homespun.storage.cache import cached
from homespun.storage.files import read_json, write_json


def has_images(files: Sequence[Path], read_options: ReadOptions) -> bool:
    """Audio and video are refused here, because the user of a model that takes them expects them to be trained on."""
    found = False
    for path in files:
        survey = _cached_survey(path, read_options)
        if survey["media_line"] is not None and not read_options.skip_bad_rows:
            raise InputError(
                f"{place(path, survey['media_line'])}: the row {HAS_MEDIA}. "
                "Remove such rows, or pass --skip-bad-rows to leave them out."
            )
        found |= survey["images"]
    return found


def _cached_survey(path: Path, read_options: ReadOptions) -> dict[str, Any]:
    def write(folder: Path) -> None:
        write_json(folder / "media.json", _survey(path, read_options))

    return read_json(cached("surveys", ("media", content_key([path]), read_options), write) / "media.json")


def _survey(path: Path, read_options: ReadOptions) -> dict[str, Any]:
    """Bad rows are passed over here, and reported when they are tokenized."""
    images = False
    media_line = None
    for row in read_rows([path], read_options, RowStats(skip_bad_rows=True)):
        try:
            images |= bool(read_chat(preferred_fields(row, read_options)).images)
        except UnusableRow as error:
            if str(error) == HAS_MEDIA and media_line is None:
                media_line = row.line
        except (ValueError, TypeError):
            continue
    return {"images": images, "media_line": media_line}
