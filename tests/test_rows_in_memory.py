"""Rows that are given in memory are read as the same rows in a file are, and the run keeps its own copy."""

import datetime
import decimal
import io
import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow
import pytest
from chat_support import chat, tune, write_model
from PIL import Image
from support import TINY, interrupt, train

import homespun
from homespun.config_files import read_settings
from homespun.data import images
from homespun.data.formats import image_paths, read_chat
from homespun.data.image_tokens import locate_image
from homespun.data.readers.rows import ReadOptions, RowStats, read_rows
from homespun.errors import InputError
from homespun.runs.folder import RunFolder
from homespun.runs.metrics import read_metrics

TABLES = {
    "list": list,
    "pandas": lambda rows: pd.DataFrame(rows, index=range(2 * len(rows), 0, -2)),
    "polars": pl.DataFrame,
    "datasets": datasets.Dataset.from_list,
    "datasets as numpy": lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
    "arrow": pyarrow.Table.from_pylist,
}
tables = pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)


def rows_read(data, **settings):
    given = read_settings({"data": data, **settings})
    files = list(map(Path, given.data))
    return list(read_rows(files, ReadOptions.of(given), RowStats(given.skip_bad_rows)))


def chats_read(data):
    return [read_chat(row.fields) for row in rows_read(data)]


def answers_read(data):
    return [chat.messages[-1]["content"] for chat in chats_read(data)]


def corpus():
    return [json.loads(line) for line in Path("corpus.jsonl").read_text().splitlines()]


def losses(run):
    return [(row.get("loss"), row.get("val_loss")) for row in read_metrics(RunFolder.named(run).metrics)]


@tables
def test_nested_messages_are_read_as_from_a_file(table):
    def call(**arguments):
        function = {"name": "find", "arguments": arguments}
        return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}

    ask = {"role": "user", "content": "Où?\u2028\n", "tool_calls": []}
    rows = [{"messages": [ask, call(city="Leeds")]}, {"messages": [ask, call(count=3)]}]
    Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert chats_read(table(rows)) == chats_read("chats.jsonl")


@tables
def test_numbers_dates_and_empty_cells_are_read_as_they_were_typed(table):
    def answers(*values):
        return answers_read(table([{"prompt": "?", "completion": value} for value in values]))

    assert answers(datetime.date(2024, 5, 1)) == ["2024-05-01"]
    assert answers(datetime.datetime(2024, 5, 1, 9, 30)) == ["2024-05-01 09:30:00"]
    assert answers(np.float32(0.1)) == ["0.1"] or table is pl.DataFrame  # it makes a float64 of that
    assert answers(decimal.Decimal("1.50")) == ["1.50"]
    assert answers(True) == ["true"]
    for cells in ([3, None], ["3", None], [0.5, float("nan")], [datetime.datetime(2024, 5, 1), None]):
        first, second = rows_read(table([{"text": "a", "cell": cell} for cell in cells]))
        assert str(first.fields["cell"]) == str(cells[0]).removesuffix(" 00:00:00")
        assert second.fields["cell"] is None


def test_numpy_values_and_a_named_index():
    cells = [np.int64(7), np.str_("a"), np.datetime64("2024-05-01", "ns"), np.array(2), np.float16(0.1)]
    assert answers_read([{"prompt": "?", "completion": cell} for cell in cells]) == ["7", "a", "2024-05-01", "2", "0.1"]
    assert answers_read(pl.DataFrame({"prompt": ["?"], "completion": pl.Series([0.1], dtype=pl.Float32)})) == ["0.1"]

    rows = [{"prompt": "Who?", "completion": "Me."}]
    assert chats_read(pd.DataFrame(rows).set_index("prompt")) == chats_read(rows)
    messages = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}]
    assert chats_read(pd.DataFrame({"messages": [np.array(messages)]})) == chats_read(rows)


def test_a_datasets_transform_and_max_rows_apply():
    dataset = datasets.Dataset.from_dict({"body": ["a", "b", "c"]})
    dataset.set_transform(lambda batch: {"text": [body.upper() for body in batch["body"]]})
    [path] = read_settings({"data": dataset, "max_rows": 2}).data
    assert Path(path).read_text().splitlines() == ['{"text": "A"}', '{"text": "B"}']


def test_images_have_the_pixels_of_their_files():
    pixels = np.random.default_rng(0).integers(256, size=(6, 4, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # it lies on its side
    Image.fromarray(pixels).save("photo.jpg", exif=exif)
    photo = Image.open(io.BytesIO(Path("photo.jpg").read_bytes()))
    in_message = [{"role": "user", "content": [{"type": "image", "image": photo}]}]
    features = datasets.Features({"image": datasets.Image()})
    for data in (
        [{"image": photo}],
        [{"images": [Path("photo.jpg")]}],
        [{"messages": in_message}],
        pd.DataFrame({"image": [photo]}),
        datasets.Dataset.from_dict({"image": [Path("photo.jpg").read_bytes()]}, features),
        datasets.Dataset.from_dict({"image": ["photo.jpg"]}, features),
    ):
        [row] = rows_read(data)
        [name] = image_paths(row.fields)
        assert np.array_equal(images.load(locate_image(name, row.path.parent)), images.load("photo.jpg"))
    assert locate_image("gone.png", row.path.parent) == str(Path("gone.png").absolute())
    assert rows_read([{"image": photo}]) != rows_read([{"image": photo.rotate(180)}])


def test_bad_rows_are_named():
    good = {"text": "Wool."}
    cases = [
        ([good, good, {"body": "Flax."}], "^row 3 of data: "),
        (["corpus.jsonl", [good, {"text": ["Flax."]}]], r"^row 2 of data\[1\]: "),
        ([good, {"text": "\ud800"}], "^row 2 of data: .*UTF-8"),
        ([good, None], "^row 2 of data: it is of type NoneType"),
        ([good, {"text": object()}], "^row 2 of data: `text` holds a value of type object"),
        (["The first text.", "The second\ntext."], "give texts as rows"),
        (pd.Series(["Wool."]), "^row 1 of data: .*give texts as rows"),
        ([[{"role": "user", "content": "Hi"}]], "is a list of messages"),
        (pd.DataFrame({"text": []}), "^data has no rows"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns named 'text'"),
        ({"text": ["Wool."]}, "^data is one dict"),
        (datasets.DatasetDict(test=datasets.Dataset.from_list([good])), r"dataset\['test'\]"),
        (datasets.Dataset.from_list([good]).to_iterable_dataset(), r"Give list\(rows\)"),
        (iter([good]), r"Give list\(rows\)"),
        (pl.LazyFrame([good]), r"collect\(\)"),
    ]
    for data, message in cases:
        with pytest.raises(InputError, match=message):
            homespun.preview(**TINY | {"data": data})


def test_bad_rows_can_be_skipped(caplog):
    caplog.set_level("INFO", "homespun")
    train(data=corpus(), val_data=[*corpus()[:9], None], skip_bad_rows=True, steps=1)
    assert "malformed: 1 (first at row 10 of val_data)" in caplog.text
    assert "rows-" not in caplog.text


def test_a_mixture_trains_as_its_files_do():
    rows = corpus()
    Path("part.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:40]))
    train("files", data=["part.jsonl", "corpus.jsonl"], mix=[3, 1], val_data="part.jsonl", steps=3)
    run = train("rows", data=[pd.DataFrame(rows[:40]), "corpus.jsonl"], mix=[3, 1], val_data=rows[:40], steps=3)
    assert losses("rows") == losses("files")
    assert homespun.eval(run, pl.DataFrame(rows[:40])) == homespun.eval("files", "part.jsonl")
    tokenizers = [
        homespun.tokenizer(data=data, vocab_size=280, out_path=f"tokenizer-{index}") / "tokenizer.json"
        for index, data in enumerate((rows[:40], "part.jsonl"))
    ]
    assert tokenizers[0].read_text() == tokenizers[1].read_text()


def test_the_same_rows_find_the_same_run_and_others_do_not():
    rows = corpus()
    first = train(None, data=rows, steps=1)
    seen = []
    assert train(None, data=pd.DataFrame(rows), steps=1, on_record=seen.append) == first
    assert seen == []
    assert train(None, data=rows[1:], steps=1).name != first.name
    with pytest.raises(InputError, match="the content of data has changed"):
        train(first.name, data=rows[1:], steps=1)


def test_a_run_outlives_the_cache_and_may_move():
    rows = corpus()[2:]  # no other test's, since the cache is shared
    whole = train("whole", data=rows, steps=4)
    interrupt(2, train, data=rows, steps=4)
    stored = json.loads(Path("runs/run/run.json").read_text())["settings"]["data"]
    assert [Path(path).parent for path in stored] == [Path("runs/run/data").absolute()]

    [cached] = read_settings({"data": rows}).data
    shutil.rmtree(Path(cached).parent)
    Path("runs/run").rename("runs/moved")
    assert Path(RunFolder.named("moved").manifest().settings["data"][0]).is_file()
    assert homespun.train(config="runs/moved/config.yaml", name="moved").loss == whole.loss
    assert homespun.train(config="runs/moved/config.yaml", overwrite=True).loss == whole.loss
    assert homespun.train(config="runs/moved/config.yaml").steps == 4


def test_compare_and_a_continued_run_need_neither_the_cache_nor_the_parent():
    write_model()
    rows = [chat(f"Who is weaver {number}?", "Me.") for number in range(6)]
    parent = tune("parent", data=rows[:4], val_data=rows[4:], steps=1)
    given = read_settings({"data": rows[:4], "val_data": rows[4:]})
    for cached in (*given.data, *given.val_data):
        shutil.rmtree(Path(cached).parent)

    child = homespun.train(continue_from=parent, steps=1, device="cpu")
    shutil.rmtree(parent)
    options = {"max_tokens": 1, "general_text": corpus()[:1], "device": "cpu"}
    held_out = homespun.compare(child, **options)
    assert held_out.rows == 2
    assert homespun.compare(child, data=pd.DataFrame(rows[4:]), **options).models == held_out.models


def test_a_continued_run_knows_its_parents_validation_rows():
    rows = corpus()
    parent = train("parent", data=rows[:30], val_data=rows[30:], steps=1)
    with pytest.raises(InputError, match="All of this data was held out"):
        homespun.train(continue_from=parent, data=rows[30:], steps=1, device="cpu")
