"""The file that holds every answer: a JSON object for each row."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from homespun.comparing.contenders import Contender
from homespun.comparing.measuring import Measured
from homespun.data.prompts import PromptRow
from homespun.errors import InputError
from homespun.rewards.answers import reference_answer
from homespun.rewards.base import Rewards
from homespun.runs.folder import RUNS
from homespun.storage.files import write_blocks

DEFAULT_NAME = "answers.jsonl"
SIGNATURE = b'{"compared_row": '  # how the file begins, so that no other is ever replaced


def answers_path(out_path: str | Path | None, run: Contender, inputs: Sequence[Path]) -> Path:
    """By default, in the run's folder. Only the answers of an earlier comparison may be there already."""
    path = Path(out_path).expanduser() if out_path else (run.folder.path if run.folder else RUNS) / DEFAULT_NAME
    if path.exists() and (any(path.samefile(file) for file in inputs) or not _holds_answers(path)):
        raise InputError(f"{path} already exists, and Homespun never overwrites your files. Name a new --out-path.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"The answers cannot be written in {folder}. Name another --out-path.")
    return path


def write_answers(
    path: Path,
    rows: Sequence[PromptRow],
    measured: Mapping[Contender, Measured],
    rewards: Mapping[Contender, Rewards],
    seen: Mapping[Contender, Collection[int]],
) -> None:
    """`seen` has the indices of the rows that each model was trained on."""

    def answer_record(contender: Contender, index: int) -> dict[str, Any]:
        answer = measured[contender].answers[index]
        record = {
            "model": contender.name,
            "answer": answer.text,
            "score": rewards[contender].values[index],
            "cut_off": measured[contender].cut_off[index],
            "in_training_data": index in seen[contender],
        }
        extras = {column: values[index] for column, values in rewards[contender].extras.items()}
        optional = {"reasoning": answer.reasoning, "tool_calls": answer.calls, "extra": extras}
        return record | {key: value for key, value in optional.items() if value}

    def line(index: int, row: PromptRow) -> bytes:
        record = {
            "compared_row": index + 1,
            "place": row.place,
            "prompt": row.prompt_as_given,
            "reference": str(reference_answer(row.reference)) if row.reference else None,
            "answers": [answer_record(contender, index) for contender in measured],
        }
        return (json.dumps(record, ensure_ascii=False, default=str) + "\n").encode(errors="backslashreplace")

    path.parent.mkdir(parents=True, exist_ok=True)
    write_blocks(path, (line(index, row) for index, row in enumerate(rows)))


def _holds_answers(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE
