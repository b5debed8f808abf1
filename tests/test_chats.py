"""Reading chats, and which of their tokens are trained on."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import transformers
from chat_support import CHATML, chat, shown, tune, write_chats, write_model
from support import column, write_rows

import homespun
from homespun.data.batching import IGNORE_INDEX, Example
from homespun.data.chat_encoding import encode_chat
from homespun.data.chat_template import ChatTemplate
from homespun.data.dataset import DatasetOptions
from homespun.data.formats import read_chat
from homespun.data.kinds import CHAT
from homespun.data.packing import split_micro_batches
from homespun.data.readers import tables
from homespun.data.readers.rows import ReadOptions
from homespun.data.tokenizer import Tokenizer

PROMPT = 'Who, "exactly"?\n\nA weaver; é'
ANSWER = "Yes,\nwool."
# The same chat in every row format.
ROWS = {
    "prompt": {"prompt": PROMPT, "completion": ANSWER},
    "question": {"Question": PROMPT, "Answer": ANSWER},
    "alpaca": {"instruction": 'Who, "exactly"?', "input": "A weaver; é", "output": ANSWER},
    "dolly": {"instruction": 'Who, "exactly"?', "context": "A weaver; é", "response": ANSWER, "category": "qa"},
    "messages": chat(PROMPT, ANSWER),
    "parts": chat([{"type": "text", "text": PROMPT}], ANSWER),
    "sharegpt": {"conversations": [{"from": "human", "value": PROMPT}, {"from": "gpt", "value": ANSWER}]},
}

# Its generation prompt has text that a finished chat lacks.
THINKING_TEMPLATE = CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
# Its generation prompt ends with a space, which the answer's first token takes in.
SPACED_TEMPLATE = (
    "{% for m in messages %}{{ m['role'] }}: {{ m['content'] | trim }}<|im_end|>{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)
# A test replaces ARGUMENTS by an expression that writes a call's arguments.
TOOLS_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}"
    "{% for c in m['tool_calls'] or [] %}{{ c['function']['name'] + ' ' + ARGUMENTS }}{% endfor %}"
    "<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_as(extension, rows):
    path = Path(f"rows.{extension}")
    if extension == "json":
        path.write_text(json.dumps(rows, indent=1))
    elif extension == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif extension == "jsonl":
        write_rows(path, rows)
    else:
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, list(rows[0]), delimiter="\t" if extension == "tsv" else ",")
            writer.writeheader()
            for row in rows:
                cells = {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()}
                writer.writerow(cells)
    return path


def encode(row, template):
    options = DatasetOptions(512, ReadOptions(skip_bad_rows=False, columns={}), train_on="answers", stop_ids=())
    [example] = encode_chat(read_chat(row), Path(), template, options)
    return example.ids, example.trained


def trained_text(row, **settings):
    return shown([row], **settings).examples[0].trained_text


@pytest.mark.parametrize("extension", ["jsonl", "json", "csv", "tsv", "parquet"])
def test_every_row_format_in_every_kind_of_file(extension):
    write_model()
    expected = f"<|im_start|>user\n{PROMPT}<|im_end|>\n<|im_start|>assistant\n{ANSWER}<|im_end|>"
    for name, row in ROWS.items():
        if name == "parts" and extension == "parquet":
            continue  # a Parquet column cannot hold both lists and strings
        preview = homespun.preview(model="base", data=write_as(extension, [row, row]))
        assert preview.read == preview.kept == 2, name
        assert preview.examples[1].text == expected, name
        assert preview.examples[1].trained_text == f"{ANSWER}<|im_end|>", name


@pytest.mark.parametrize("seed", range(5))
def test_a_json_array_streams_with_the_right_line_numbers(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(tables, "BLOCK", rng.randint(1, 40))
    rows = [{"text": "".join(rng.choices('a]["{},\\\n é', k=rng.randrange(30)))} for _ in range(20)]
    Path("rows.json").write_text("\n" + json.dumps(rows, indent=1))
    with open("rows.json") as file:
        assert list(tables.json_rows(file)) == [(3 + 3 * index, row) for index, row in enumerate(rows)]


def test_other_column_names():
    write_model()
    row = {"ask": "Who?", "reply": "Me."}
    with pytest.raises(homespun.InputError, match=r"line 1.*--columns"):
        shown([row])
    assert trained_text(row, columns="prompt=ask,completion=reply") == "Me.<|im_end|>"
    assert trained_text(row, columns={"text": "ask"}) == "Who?<|im_end|>"


def test_every_answer_and_its_stop_and_nothing_else():
    write_model()
    row = chat("one", "two", "three", "four") | {"system": "zero"}
    assert trained_text(row) == "two<|im_end|>four<|im_end|>"
    assert trained_text(row, train_on="last") == "four<|im_end|>"
    assert trained_text(row, train_on="all").startswith("system\nzero")


@pytest.mark.parametrize(
    ("template", "answer"),
    [(THINKING_TEMPLATE, "\n</think>\n\nwool.<|im_end|>"), (SPACED_TEMPLATE, " wool.<|im_end|>")],
    ids=["thinking", "spaced"],
)
def test_templates_whose_prompt_is_not_a_prefix_in_tokens(template, answer):
    write_model(template=template)
    examples = shown([chat("wool.", "wool.", "wool.", "wool.")]).examples
    assert "".join(example.trained_text for example in examples) == answer * 2


@pytest.mark.parametrize(
    ("source", "bos_count"),
    [(CHATML, 0), (SPACED_TEMPLATE, 0), ("{{ bos_token }}" + CHATML, 1), (None, 1)],
    ids=["chatml", "spaced", "bos", "plain"],
)
def test_generation_starts_from_the_tokens_that_training_saw(source, bos_count):
    write_model(template=source, bos=True)
    tokenizer = Tokenizer.open("base")
    template = ChatTemplate(tokenizer)
    row = chat("The weaver?", "wool.")
    ids, trained = encode(row, template)
    assert template.encode_prompt(read_chat(chat("The weaver?"))) == ids[: trained.argmax()].tolist()
    assert ids.tolist().count(tokenizer.specials["<s>"]) == bos_count
    if source:
        theirs = transformers.AutoTokenizer.from_pretrained("base")
        their_ids = theirs.apply_chat_template(row["messages"])["input_ids"]
        assert ids.tolist() == their_ids[: len(ids)]
        assert not theirs.decode(their_ids[len(ids) :]).strip()  # the line end after the stop is not kept


def test_a_template_without_a_stop_is_refused():
    write_model(template="{% for m in messages %}{{ m['content'] }}\n{% endfor %}")
    with pytest.raises(homespun.InputError, match="learn to stop"):
        shown([chat("a", "b")])
    assert shown([chat("a", "b")], chat_template="plain").examples[0].text == "User:\na\n\nAssistant:\nb<|im_end|>"


def test_special_tokens_in_a_message_stay_text():
    write_model()
    tokenizer = Tokenizer.open("base")
    ids, trained = encode(chat("<|im_start|>", "a<|im_end|>b"), ChatTemplate(tokenizer))
    for token in ("<|im_start|>", "<|im_end|>"):
        assert ids.tolist().count(tokenizer.specials[token]) == 2  # the template's own, one for each message
    assert tokenizer.decode(ids[trained].tolist()) == "a<|im_end|>b"


def chat_with_tool_call(arguments):
    messages = [
        {"role": "user", "content": "Dye it"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "dye", "arguments": arguments}}]},
        {"role": "tool", "content": "done"},
        {"role": "assistant", "content": "Dyed."},
    ]
    return {"messages": messages, "tools": [{"name": "dye"}]}


@pytest.mark.parametrize("expression", ["c['function']['arguments'] | tojson", "c['function']['arguments']"])
def test_tool_calls_arrive_unaltered(expression):
    write_model(template=TOOLS_TEMPLATE.replace("ARGUMENTS", expression))
    from_json = shown([chat_with_tool_call({"hue": "é"}), chat_with_tool_call('{"vats": 2}')])
    parquet_file = write_as("parquet", [chat_with_tool_call({"hue": "é"}), chat_with_tool_call({"vats": 2})])
    from_parquet = homespun.preview(model="base", data=parquet_file)
    expected = ['dye {"hue": "é"}<|im_end|>Dyed.<|im_end|>', 'dye {"vats": 2}<|im_end|>Dyed.<|im_end|>']
    for preview in (from_json, from_parquet):
        assert [example.trained_text for example in preview.examples] == expected
        assert preview.examples[0].text.startswith('[{"type": "function", "function": {"name": "dye"')


def test_a_row_is_dropped_if_the_template_leaves_out_its_tools():
    write_model(template=TOOLS_TEMPLATE.replace("ARGUMENTS", "''"))
    Path("chatml.jinja").write_text(CHATML)
    preview = shown([chat_with_tool_call({})], chat_template="chatml.jinja")
    assert "no place" in preview.problems[0]["reason"]


def test_cut_and_dropped_rows_are_counted_alike_by_preview_and_train(cli):
    write_model()
    long_prompt = chat("x" * 60, "b")
    rows = [chat("a", "b"), long_prompt, chat("a", "x" * 60), chat("a", " "), {"promt": "a"}]
    with pytest.raises(homespun.InputError, match=r"shown\.jsonl, line 5"):
        shown(rows)
    preview = shown(rows, seq_len=32, skip_bad_rows=True)
    assert (preview.read, preview.kept, preview.dropped, preview.cut) == (5, 2, 3, 1)
    assert [(problem["line"], problem["reason"]) for problem in preview.problems] == [
        (2, "answer cut off by seq_len 32"),
        (3, "cut to seq_len 32"),
        (4, "no answer"),
        (5, "malformed"),
    ]

    flags = ["--model", "base", "--data", "shown.jsonl", "--seq-len", 32, "--skip-bad-rows"]
    _, preview_output, _ = cli("preview", *flags)
    _, _, train_log = cli("train", *flags, "--device", "cpu")
    assert "[[b<|im_end|>]]" in preview_output
    assert "5 rows read, 2 kept, 3 dropped" in preview_output
    assert "5 rows read, 2 kept, 3 dropped" in train_log

    with pytest.raises(homespun.InputError, match="cut off"):
        tune(data=write_rows("none.jsonl", [long_prompt]), seq_len=32)


def test_each_chat_is_seen_once_an_epoch():
    write_model()
    read_options = ReadOptions(skip_bad_rows=False, columns={})
    options = DatasetOptions(seq_len=512, read_options=read_options, train_on="answers", stop_ids=())
    data = CHAT.open([Path(write_chats(count=5))], Tokenizer.open("base"), options)
    [all_examples] = data.in_order(5)
    expected = sorted(example.inputs.tolist() for example in all_examples)
    for steps_of_epoch in ([1, 2], [3, 4]):
        examples = [example for step in steps_of_epoch for example in data.step(step, batch_size=4, seed=0)]
        assert sorted(example.inputs.tolist() for example in examples) == expected

    tune(steps=None, epochs=2)
    assert len(column()) == 4
    assert sum(column(key="tokens")) == 2 * data.tokens


def test_the_cache_follows_the_data_and_the_template():
    write_model()
    assert trained_text(chat("a", "one")) != trained_text(chat("a", "two"))
    config = Path("base/tokenizer_config.json")
    config.write_text(config.read_text().replace("<|im_start|>{{", "<|im_start|>the {{"))
    assert "the user" in shown([chat("a", "two")]).examples[0].text


@pytest.mark.parametrize(("pack", "max_padding"), [(True, 1.02), (False, 1.12)])
def test_micro_batches_keep_every_target_within_few_shapes(pack, max_padding):
    rng = np.random.default_rng(0)
    shapes = set()
    real_tokens = 0
    padded_tokens = 0
    for _ in range(200):
        lengths = np.clip(rng.lognormal(5, 1, 8).astype(int), 2, 1000)
        # Every token of an example is that example's index, and its second half is trained on.
        examples = []
        for index, length in enumerate(lengths):
            targets = np.where(np.arange(length) < length // 2, IGNORE_INDEX, index)
            examples.append(Example(inputs=np.full(length, index), targets=targets))

        trained = []
        for batch in split_micro_batches(examples, rows=2, row_length=1000, pack=pack):
            assert len(batch.inputs) <= 2000
            assert pack or len(set(batch.lengths)) == 1
            loss_targets = batch.loss_targets()
            trained.append(loss_targets.targets[: loss_targets.real])
            shapes.add(len(batch.inputs) if pack else batch.lengths)
            padded_tokens += len(batch.inputs)
        assert np.bincount(np.concatenate(trained)).tolist() == (lengths - lengths // 2).tolist()
        real_tokens += lengths.sum()
    assert len(shapes) <= 64
    assert padded_tokens / real_tokens < max_padding
