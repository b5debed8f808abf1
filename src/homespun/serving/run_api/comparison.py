"""A page of the answers that `homespun compare` left in a run's folder."""

import json
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from homespun.comparing.answers_file import DEFAULT_NAME
from homespun.comparing.statistics import interval, score_bounds
from homespun.runs.folder import RunFolder
from homespun.serving.run_api.files import stamp
from homespun.serving.run_api.shapes import ComparedAnswer, ComparedModel, ComparedRow, ComparisonPage, Message

FILTERS = ("all", "better", "worse")


class _Index(NamedTuple):
    models: list[ComparedModel]
    changed: list[str]
    offsets: dict[str, list[int]]  # of the lines under each filter


def comparison_page(folder: RunFolder, show: str, offset: int, limit: int) -> ComparisonPage:
    path = folder.path / DEFAULT_NAME
    if not path.exists():
        return ComparisonPage(message="This run has not been compared yet.")
    index = _index(path, folder.path.name, stamp(path))
    rows = []
    with path.open("rb") as file:
        for position in index.offsets[show][offset : offset + limit]:
            file.seek(position)
            rows.append(_row(json.loads(file.readline())))
    return ComparisonPage(
        modified=path.stat().st_mtime,
        models=index.models,
        changed=index.changed,
        counts={name: len(offsets) for name, offsets in index.offsets.items()},
        total=len(index.offsets[show]),
        offset=offset,
        rows=rows,
    )


@lru_cache(maxsize=8)
def _index(path: Path, run_name: str, version: object) -> _Index:
    """`version` only tells one content of the file from another."""
    names: list[str] = []
    offsets = []
    scored: dict[int, list[float]] = {}  # by offset. As in `compare`, a row counts only if every model has a score
    with path.open("rb") as file:
        position = 0
        for line in file:
            answers = json.loads(line)["answers"]
            names = [answer["model"] for answer in answers]
            offsets.append(position)
            if all(answer["score"] is not None for answer in answers):
                scored[position] = [answer["score"] for answer in answers]
            position += len(line)

    # The run's base comes first. A run without one may come first itself, and is then what the last is set against.
    after = names.index(run_name) if run_name in names[1:] else len(names) - 1
    return _Index(
        models=_models(names, list(scored.values())),
        changed=[names[0], names[after]],
        offsets={
            "all": offsets,
            "better": [position for position, scores in scored.items() if scores[after] > scores[0]],
            "worse": [position for position, scores in scored.items() if scores[after] < scores[0]],
        },
    )


def _models(names: list[str], rows: list[list[float]]) -> list[ComparedModel]:
    if not rows:
        return [ComparedModel(name, None, None, None) for name in names]
    bounds = score_bounds({score for row in rows for score in row})
    return [
        ComparedModel(name, fmean(scores), *interval(scores, bounds))
        for name, scores in zip(names, zip(*rows, strict=True), strict=True)
    ]


def _row(record: dict[str, Any]) -> ComparedRow:
    prompt = record["prompt"]
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return ComparedRow(
        number=record["compared_row"],
        place=record["place"],
        prompt=[Message(message["role"], _text_of(message)) for message in messages],
        reference=record["reference"],
        answers=[
            ComparedAnswer(
                model=answer["model"],
                answer=answer["answer"],
                score=answer["score"],
                cut_off=answer["cut_off"],
                in_training_data=answer["in_training_data"],
                reasoning=answer.get("reasoning"),
                tool_calls=answer.get("tool_calls", []),
            )
            for answer in record["answers"]
        ],
    )


def _text_of(message: dict[str, Any]) -> str:
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return "\n".join(part for part in (message["content"], *calls) if part)
