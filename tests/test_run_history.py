"""Following a run's logs as they grow and are rewound, against plain readings of the whole files."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

from homespun.runs import columns, history, points, tail
from homespun.runs.folder import RunFolder
from homespun.runs.history import History
from homespun.runs.metrics import MetricsLog, read_metrics


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """A few thousand steps then take the paths that a million do."""
    monkeypatch.setattr(points, "MAX_POINTS", 64)
    monkeypatch.setattr(tail, "BLOCK_BYTES", 2**14)
    monkeypatch.setattr(history, "BLOCK_BYTES", 2**14)
    monkeypatch.setattr(columns, "MIN_BYTES_FOR_ARROW", 2**13)


@pytest.fixture
def folder():
    Path("run").mkdir()
    return RunFolder(Path("run"))


def rows(first, last, seed=0, **more):
    rng = random.Random(seed)
    for step in range(first, last + 1):
        yield {"step": step, "loss": rng.uniform(1, 2), "tokens": 10, "seconds": rng.uniform(0.1, 0.2), **more}
        if step % 100 == 0:
            yield {"step": step, "val_loss": rng.random(), "val_seconds": 1.0, "samples": {"Who?": f"at {step}"}}


def text_of(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def append(path, content):
    with path.open("ab") as file:
        file.write(content if isinstance(content, bytes) else text_of(content))


def read(folder):
    whole = History(folder)
    whole.update()
    return whole


def test_buckets_have_the_means_and_keep_a_spike_and_a_dip(folder):
    records = list(rows(1, 3000))
    by_step = {record["step"]: record for record in records if "loss" in record}
    by_step[1234]["loss"], by_step[77]["loss"] = 99.0, -5.0
    append(folder.metrics, records)

    lines = read(folder).points(0, 10**9, 50)
    loss = lines["loss"].array
    assert lines["loss"].width == 64 and loss["step"].tolist() == [*range(64, 3000, 64), 3000]
    for point, first in zip(loss, range(1, 3000, 64), strict=True):
        values = [by_step[step]["loss"] for step in range(first, int(point["step"]) + 1)]
        assert point["total"] / point["weight"] == pytest.approx(np.mean(values))
        assert (point["low"], point["high"], point["tokens"]) == (min(values), max(values), 10 * point["step"])
    assert (loss["low"].min(), loss["high"].max()) == (-5, 99)
    assert loss["seconds"][-1] == pytest.approx(sum(record["seconds"] for record in by_step.values()) + 29)
    assert lines["val_loss"].width == 1 and len(lines["val_loss"].array) == 30


@pytest.mark.parametrize(("first", "last"), [(1, 40), (1211, 1250), (2990, 5000), (700, 700)])
def test_a_narrow_range_has_every_step(folder, first, last):
    append(folder.metrics, rows(1, 3000))
    line = read(folder).points(first, last, 50)["loss"]
    expected = [record for record in rows(1, 3000) if "loss" in record and first <= record["step"] <= last]
    assert line.width == 1 and line.array["total"].tolist() == [record["loss"] for record in expected]
    assert line.array["tokens"].tolist() == [10 * record["step"] for record in expected]


def test_how_the_file_arrives_makes_no_difference(folder):
    content = text_of(rows(1, 2000))
    rng = random.Random(0)
    followed = History(folder)
    written = 0
    while written < len(content):
        size = rng.choice([1, 50, 3000, 20_000])  # most of these end within a line
        append(folder.metrics, content[written : written + size])
        written += size
        assert not followed.is_outdated()
        followed.update()
        followed.points(950, 1010, 64)

    whole = read(folder)
    for first, last in [(0, 2000), (950, 1010), (1950, 2010)]:
        for name, line in whole.points(first, last, 64).items():
            np.testing.assert_allclose(followed.points(first, last, 64)[name].array.tolist(), line.array.tolist())
    assert followed.sample_steps == list(range(100, 2001, 100))
    assert all(followed.validation(step)["samples"] == {"Who?": f"at {step}"} for step in followed.sample_steps)


def test_a_range_that_is_still_being_trained_fills_up(folder):
    append(folder.metrics, rows(1, 3000))
    followed = read(folder)
    for last in range(3010, 3200, 10):  # this passes the end of a block
        append(folder.metrics, rows(last - 9, last))
        followed.update()
        loss = followed.points(2990, 4000, 64)["loss"].array
        assert (loss["weight"].sum(), loss["step"][-1]) == (last - 2989, last)


def test_only_what_was_appended_is_parsed(folder, monkeypatch):
    append(folder.metrics, rows(1, 2000))
    followed = read(folder)
    followed.points(500, 600, 32)
    parsed = []
    monkeypatch.setattr(history, "parse_columns", lambda block: parsed.append(block) or columns.parse_columns(block))
    append(folder.metrics, rows(2001, 2003))
    followed.update()
    followed.points(0, 10**9, 32)
    followed.points(500, 600, 32)
    assert parsed == [text_of(rows(2001, 2003))]


def test_a_rewind_is_noticed_even_if_the_file_is_as_long_again(folder):
    append(folder.metrics, rows(1, 300))
    followed = read(folder)
    MetricsLog(folder.metrics, step=300, validated=300).close()  # this resume has nothing to do again
    assert not followed.is_outdated()

    MetricsLog(folder.metrics, step=250, validated=200).close()
    assert followed.is_outdated()
    append(folder.metrics, rows(251, 400, seed=1))
    assert followed.is_outdated()
    followed.update()
    assert followed.tokens == 3000  # it took none of the other file
    folder.metrics.unlink()
    assert followed.is_outdated()


@pytest.mark.parametrize(
    "damage",
    [b'{"step": 5, "lo\n', b"\0\0\0\xff\n", b"[1]\n", b'{"loss": 7}\n', b'{"step": 5, "loss": "x"}\n', b"\n"]
    + [b'{"step": 5, "loss": %s}\n' % value for value in (b"null", b"NaN", b"Infinity")],
)
def test_damaged_lines_and_numbers_that_are_not_finite_are_skipped(folder, damage):
    append(folder.metrics, text_of(rows(1, 5)) + damage + text_of(rows(6, 500)))
    loss = read(folder).lines["loss"].array
    good = [record["loss"] for record in [*rows(1, 5), *rows(6, 500)] if "loss" in record]
    assert loss["weight"].sum() == 500 and loss["total"].sum() == pytest.approx(sum(good))


def test_arrow_and_python_parse_alike():
    records = [*rows(1, 150), *rows(151, 160, device_tokens=[7, 3]), *rows(161, 210, device_tokens=[5, 0, 5], kl=None)]
    fast, plain = columns._parse_with_arrow(text_of(records)), columns._parse_each_line(text_of(records))
    assert fast.keys() == plain.keys() - {"kl"}
    np.testing.assert_equal(fast, {name: plain[name] for name in fast})


def test_devices_may_change_between_starts(folder):
    def start(step, *labels):
        append(folder.health, [{"kind": "start", "step": step, "labels": labels}, {"kind": "step", "step": step + 1}])

    start(0, "cpu")
    append(folder.metrics, rows(1, 200))
    start(200, "lost")  # it was killed before it saved
    start(200, "a", "b")
    append(folder.metrics, rows(201, 300, device_tokens=[8, 2], device_seconds=[0.1, 0.05]))
    start(300, "a", "b")
    append(folder.metrics, rows(301, 400, device_tokens=[6, 4], device_seconds=[0.1, 0.05]))
    start(400, "a", "c")
    append(folder.metrics, rows(401, 410, device_tokens=[10, 0], device_seconds=[0.1, 0.0]))
    start(410)  # as an earlier release wrote it
    append(folder.metrics, rows(411, 420, device_tokens=[4, 3, 3], device_seconds=[0.1, 0.1, 0.1]))

    stretches = read(folder).stretches
    assert [(each.labels, each.first_step, each.last_step, each.tokens.tolist()) for each in stretches] == [
        (["cpu"], 1, 200, [2000]),
        (["a", "b"], 201, 400, [1400, 600]),
        (["a", "c"], 401, 410, [100, 0]),
        (["process 0", "process 1", "process 2"], 411, 420, [40, 30, 30]),
    ]
    assert stretches[1].compute_seconds.tolist() == pytest.approx([20, 10])
    step_seconds = sum(record.get("seconds", 0) for record in read_metrics(folder.metrics))
    assert sum(each.step_seconds for each in stretches) == pytest.approx(step_seconds)
