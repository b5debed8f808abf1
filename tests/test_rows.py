"""Every part of a row is trained on as it was meant, or is named, counted or refused."""

import csv
import json
import shlex
import zipfile
from dataclasses import asdict
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from support import write_rows

import homespun
from homespun.data.columns import unknown_columns_advice
from homespun.data.formats import image_paths, is_answer, read_chat
from homespun.data.readers.rows import ReadOptions, RowStats, read_rows
from homespun.data.unusable import UnusableRow

ASK = {"role": "user", "content": "Who?"}
REPLY = {"role": "assistant", "content": "Me."}
PAIR = {"prompt": "Who?", "completion": "Me."}
CALL = {"name": "dye", "arguments": {"hue": "red"}}
CALL_JSON = json.dumps(CALL)
CALLS = [{"type": "function", "function": CALL}]
TOOL = {"name": "dye", "parameters": {"type": "object"}}
THOUGHT = "<think>\nUse {red}, in a <tool_call>.\n</think>"


def read(source, flag="", skip_bad_rows=False):
    """The rows of a file or of a list, under a flag as a message writes it, and what became of them."""
    path = Path(write_rows("rows.jsonl", source) if isinstance(source, list) else source)
    columns = dict(entry.split("=") for entry in shlex.split(flag)[1].split(",")) if flag else {}
    row_stats = RowStats(skip_bad_rows)
    rows = read_rows([path], ReadOptions(skip_bad_rows, columns), row_stats)
    return [row.fields for row in rows], row_stats


def texts(source, flag=""):
    return [[message["content"] for message in read_chat(row).messages] for row in read(source, flag)[0]]


def answer_of(**message):
    return read_chat({"messages": [ASK, {"role": "assistant", **message}]}).messages[-1]


def save(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


# Reasoning and tools


@pytest.mark.parametrize(
    "message",
    [
        {"content": "Me.", "reasoning_content": "Hm."},
        {"content": "Me.", "reasoning": "Hm.", "reasoning_content": "Hm."},
        {"content": "Me.", "thinking": "Hm.", "reasoning": None},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Me."}]},
        {"content": [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "Me."}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"text": "Me."}]},
    ],
)
def test_reasoning_has_one_key(message):
    assert answer_of(**message) == REPLY | {"reasoning_content": "Hm."}


def test_reasoning_in_a_column_inline_and_alone():
    assert read_chat(PAIR | {"thinking": "Hm."}).messages[-1] == REPLY | {"reasoning_content": "Hm."}
    assert read_chat(PAIR | {"reasoning": "off"}).messages[-1] == REPLY
    inline = "<think>Hm.</think>Me."
    assert read_chat(PAIR | {"completion": inline, "reasoning": "Hm."}).messages[-1] == REPLY | {"content": inline}
    assert is_answer(answer_of(reasoning="Hm."))
    assert not is_answer(read_chat(PAIR | {"completion": None, "reasoning": "Hm."}).messages[-1])


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (CALL_JSON, "", 1),
        (f"[{CALL_JSON}, {CALL_JSON}]", "", 2),
        (f"{THOUGHT}\n\n{CALL_JSON}", THOUGHT, 1),
        (f"{THOUGHT}\n\nWait.\n[\n{CALL_JSON}]", f"{THOUGHT}\n\nWait.", 1),
        (f"{THOUGHT}\n\nWait.\n" + f"<tool_call>\n{CALL_JSON}\n</tool_call>\n" * 2, f"{THOUGHT}\n\nWait.", 2),
        (CALL_JSON.replace("arguments", "parameters"), "", 1),
    ],
)
def test_a_call_after_a_thought(text, content, count):
    assert answer_of(role="function_call", content=text) == REPLY | {"content": content, "tool_calls": CALLS * count}


def test_openais_older_keys_and_template_kwargs():
    call = {"role": "assistant", "function_call": {"name": "dye", "arguments": '{"hue": "red"}'}}
    result = {"role": "function", "name": "dye", "content": 0}
    chat = read_chat({"messages": [ASK, call, result], "functions": [TOOL], "chat_template_kwargs": '{"a": false}'})
    assert chat.messages[1] == REPLY | {"content": "", "tool_calls": CALLS}
    assert chat.messages[2] == {"role": "tool", "name": "dye", "content": "0"}
    assert chat.tools == [{"type": "function", "function": TOOL}]
    assert chat.template_kwargs == {"a": False}


@pytest.mark.parametrize(
    "tool", [TOOL, json.dumps(TOOL), {"type": "function", **TOOL}, {"type": "function", "function": TOOL}]
)
def test_tools_are_wrapped_once(tool):
    assert read_chat(PAIR | {"tools": json.dumps([tool])}).tools == [{"type": "function", "function": TOOL}]


def test_a_single_image_object():
    assert image_paths({"image": {"path": "a.png"}}) == image_paths({"images": [{"path": "a.png"}]}) == ("a.png",)


# What is never a good answer


@pytest.mark.parametrize(
    "row",
    [
        PAIR | {"prompt": "<audio>Who?", "audios": ["a.wav"]},
        PAIR | {"prompt": "<video>Who?", "video": "clip7"},
        PAIR | {"videos": '["a.mp4"]'},
        {"messages": [ASK | {"content": [{"type": "input_audio", "input_audio": {}}]}, REPLY]},
    ],
)
def test_audio_and_video_are_not_trained_on(row):
    with pytest.raises(UnusableRow, match="audio or video"):
        read_chat(row)


@pytest.mark.parametrize("switch", [{"weight": 0}, {"train": False}, {"loss": False}])
def test_an_answer_that_is_switched_off_is_only_context(switch):
    assert not is_answer(answer_of(content="Me.", **switch))


def test_what_only_looks_like_it_is_trained_on():
    rows = [PAIR | {"prompt": "<video>"}, PAIR | {"video": "Looms", "rejected": False, "label": "people"}]
    assert texts(rows) == [["<video>", "Me."], ["Who?", "Me."]]


# Columns


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (PAIR | {"system_prompt": "Be brief."}, ["Be brief.", "Who?", "Me."]),
        ({"instruction": "Say.", "question": "Who?", "answer": "Me."}, ["Say.\n\nWho?", "Me."]),
        (PAIR | {"instruction": "Who?", "notes": ""}, ["Who?", "Me."]),
        ({"messages": "", "prompt": "", "question": "Who?", "answer": "Me."}, ["Who?", "Me."]),
        ({"input": [ASK], "output": "Me."}, ["Who?", "Me."]),
        ({"prompt": json.dumps([ASK]), "completion": json.dumps([REPLY])}, ["Who?", "Me."]),
        (PAIR | {"completion": json.dumps([REPLY])}, ["Who?", json.dumps([REPLY])]),
        (PAIR | {"input": float("nan"), "system": float("nan"), "history": float("nan")}, ["Who?", "Me."]),
    ],
)
def test_a_column_whose_meaning_is_plain_is_used(row, expected):
    assert texts([row]) == [expected]
    assert read([row])[1].unused_columns == {}


@pytest.mark.parametrize(
    ("row", "flag", "expected"),
    [
        ({"text": "Who?", "label": 0}, "", {"label": "--columns prompt=text,completion=label"}),
        ({"body": "a", "my tag": "b"}, "--columns text=body", {"my tag": "--columns 'prompt=body,completion=my tag'"}),
        (PAIR | {"hint": "a", "scores": [1]}, "", {"hint": "--columns context=hint", "scores": ""}),
        (PAIR | {"response": "a"}, "", {"response": "--columns completion=response"}),
        (PAIR | {"rationale": "a"}, "", {"rationale": "--columns reasoning=rationale"}),
        (PAIR | {"ask": "a"}, "--columns prompt=ask", {"prompt": "--columns prompt=ask,context=prompt"}),
        ({"messages": [ASK, REPLY], "persona": "a"}, "", {"persona": "--columns system=persona"}),
        ({"messages": [ASK | {"role": "system"}, ASK, REPLY], "system": "a"}, "", {"system": ""}),
    ],
)
def test_an_unused_column_is_named_with_the_flag_that_uses_it(row, flag, expected):
    _, row_stats = read([row, row], flag)
    assert row_stats.unused_columns == expected
    assert RowStats(**json.loads(json.dumps(asdict(row_stats)))) == row_stats
    for name, suggested in expected.items():
        assert str(row_stats).count(f"`{name}`") == 1
        assert suggested in str(row_stats)
        if suggested:
            assert name not in read([row], suggested)[1].unused_columns


@pytest.mark.parametrize(("label", "answer"), [(0, "0"), (False, "false"), ("bad", "bad")])
def test_a_labelled_table_trains_a_classifier(label, answer):
    assert texts([{"text": "Who?", "label": label}], "--columns prompt=text,completion=label") == [["Who?", answer]]


def test_preview_names_unused_columns(cli):
    flags = ["preview", "--data", save("a.csv", "text,label\nwool,1\n"), "--tokenizer", "bytes"]
    flag = "--columns prompt=text,completion=label"
    assert f"label (to use it: {flag})" in cli(*flags)[1]
    assert json.loads(cli(*flags, "--json")[1])["unused_columns"] == {"label": flag}


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"id": "a1", "ask": "Who?", "reply": "Me."}, "--columns prompt=ask,completion=reply"),
        ({"label": 1, "review": "Fine."}, "--columns prompt=review,completion=label"),
        ({"solution": "Me.", "question": "Who?"}, "--columns prompt=question,completion=solution"),
        ({"year": "1999", "body": "Wool."}, "--columns text=body"),
        ({"dialog": [ASK, REPLY]}, "--columns messages=dialog"),
        ({"data": [PAIR]}, "inside `data`"),
    ],
)
def test_advice_for_unknown_columns(row, advice):
    assert advice in unknown_columns_advice(row)


# Cells


@pytest.mark.parametrize(
    ("value", "arrow_type", "text"),
    [
        (date(2024, 5, 1), None, "2024-05-01"),
        (datetime(2024, 5, 1), None, "2024-05-01"),
        (datetime(2024, 5, 1, 9, 30), None, "2024-05-01 09:30:00"),
        (Decimal("1.50"), None, "1.50"),
        ("café".encode(), None, "café"),
        (0.1, pyarrow.float32(), "0.1"),
        (float("nan"), None, ""),
        (None, pyarrow.string(), ""),
    ],
)
def test_a_parquet_cell_reads_as_typed(value, arrow_type, text):
    table = pyarrow.table({"prompt": ["Who?"], "completion": pyarrow.array([value], arrow_type)})
    pyarrow.parquet.write_table(table, "a.parquet")
    assert texts("a.parquet") == [["Who?", text]]


def test_nested_parquet_values_read_as_typed():
    arguments = pyarrow.array([[{"a": 0.1}]], pyarrow.list_(pyarrow.struct({"a": pyarrow.float32()})))
    pyarrow.parquet.write_table(pyarrow.table({"text": pyarrow.array([None], "string"), "x": arguments}), "a.parquet")
    assert read("a.parquet")[0] == [{"text": "", "x": [{"a": 0.1}]}]


def test_bytes_in_parquet_may_be_text_or_audio():
    pyarrow.parquet.write_table(pyarrow.table({"text": ["café".encode()]}), "a.parquet")
    assert read("a.parquet")[0] == [{"text": "café"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([PAIR | {"audio": b"RIFF\xff"}]), "a.parquet")
    with pytest.raises(UnusableRow):
        texts("a.parquet")


@pytest.mark.parametrize("clean_rows", [0, 1500])
@pytest.mark.parametrize(
    "pairs",
    [
        [['"Wool', "a"], ["b", "c"], ['12"', "d"]],
        [["a", '"Wool'], ["b", "c"], ["d", '12"']],
        [['"Wool', "a"], ["b", "c"]],
        [['"Wool," she said', "a"], ['"b"', "c"]],
    ],
)
def test_a_lone_quote_in_a_tsv_is_text(pairs, clean_rows):
    pairs = [["a", "b"]] * clean_rows + pairs
    assert texts(save("a.tsv", "".join("\t".join(cells) + "\n" for cells in [list(PAIR), *pairs]))) == pairs


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("cell", ["input, output", "Say: input, output, text", 'The "a"\nand\nb', '"a"'])
def test_a_quoted_cell_stays_one_cell(cell, delimiter):
    with open("a.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([["Ask", "Reply"], [cell, "a"], ["b", cell]])
    assert texts("a.csv", "--columns prompt=ask,completion=reply") == [[cell, "a"], ["b", cell]]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.csv", "prompt,completion\nWho?,café", "cp1252"),
        ("a.csv", "Frage,Lösung\na,b", "cp1252"),
        ("a.json", '[{"messages": [{"role": "user", "content": "café"}]}]', "cp1252"),
        ("a.jsonl", '{"text": "表"}', "shift_jis"),
        ("a.json", '[{"text": "表"}]', "shift_jis"),
    ],
)
def test_an_older_encoding_is_named_as_the_cause(name, text, encoding):
    with pytest.raises(homespun.InputError, match=r"not valid UTF-8.*older encoding.*Save it as UTF-8"):
        read(save(name, text, encoding))


# Spreadsheets

OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def write_workbook(sheets, merged=""):
    """The least that makes an .xlsx file. `merged` is a range of cells in each sheet."""

    def cell(value, place):
        if isinstance(value, str):
            return f'<c r="{place}" t="inlineStr"><is><t>{value}</t></is></c>'
        if isinstance(value, date):
            return f'<c r="{place}" t="d"><v>{value}</v></c>'
        return f'<c r="{place}" t="{"b" if isinstance(value, bool) else "n"}"><v>{value + 0}</v></c>'

    entries = relations = ""
    merges = f'<mergeCells><mergeCell ref="{merged}"/></mergeCells>' if merged else ""
    with zipfile.ZipFile("a.xlsx", "w") as archive:
        for index, (name, rows) in enumerate(sheets.items(), 1):
            data = ""
            for line, row in enumerate(rows, 1):
                cells = [cell(value, f"{letter}{line}") for letter, value in zip("ABC", row, strict=False)]
                data += f'<row r="{line}">{"".join(cells)}</row>'
            archive.writestr(
                f"xl/worksheets/{index}.xml", f"<worksheet><sheetData>{data}</sheetData>{merges}</worksheet>"
            )
            entries += f'<sheet name="{name}" sheetId="{index}" r:id="r{index}"/>'
            relations += f'<Relationship Id="r{index}" Type="{OFFICE}/worksheet" Target="worksheets/{index}.xml"/>'
        archive.writestr("xl/workbook.xml", f'<workbook xmlns:r="{OFFICE}"><sheets>{entries}</sheets></workbook>')
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{relations}</Relationships>")
        root = f'<Relationship Id="r" Type="{OFFICE}/officeDocument" Target="xl/workbook.xml"/>'
        archive.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
    return "a.xlsx"


def test_a_spreadsheets_cells_read_as_typed():
    pytest.importorskip("python_calamine")
    typed = [(7.0, "7"), (0.1 + 0.2, "0.3"), (1e-5, "0.00001"), (True, "TRUE"), (date(2024, 5, 1), "2024-05-01")]
    rows = [["A title"], [], ["Prompt", "Completion"], ["Who?", "007"], *(["", value] for value, _ in typed)]
    path = write_workbook({"Data": rows}, merged="A4:A9")
    assert texts(path) == [["Who?", "007"], *(["Who?", text] for _, text in typed)]
    assert read(path)[1].reasons == {"lines above the header": 1}


def test_each_sheet_is_read_or_named():
    pytest.importorskip("python_calamine")
    sheets = {
        "Notes": [["Text"], ["Made in May"]],
        "May": [list(PAIR), ["a", "b"]],
        "June": [["completion", "prompt"], ["d", "c"]],
        "Test": [list(PAIR), ["e", "f"]],
        "Blank": [],
    }
    assert texts(write_workbook(sheets)) == [["a", "b"], ["c", "d"]]
    assert [reason.split("'")[1] for reason in read("a.xlsx")[1].reasons] == ["Notes", "Test"]
