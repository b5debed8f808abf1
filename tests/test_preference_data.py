"""Pairs and labelled answers: which rows are read as what, and which of their tokens are trained."""

import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from chat_support import write_model
from support import write_rows

import homespun
from homespun.data.batching import IGNORE_INDEX
from homespun.data.dataset import FINETUNING_SPLIT, DatasetOptions
from homespun.data.kinds import LABELLED, PAIRS
from homespun.data.prompts import read_prompts
from homespun.data.readers.rows import ReadOptions, RowStats
from homespun.data.tokenizer import Tokenizer

READ_OPTIONS = ReadOptions(skip_bad_rows=False, columns={})


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


ASK, GOOD, BAD = user("Who?"), assistant("Me."), assistant("You.")
EARLIER = [user("Hi"), assistant("Hello")]
PAIR = {"prompt": "Who?", "chosen": "Me.", "rejected": "You."}
CHAT = {"prompt": "Who?", "completion": "Me."}
END = "<|im_end|>\n"


@pytest.fixture(autouse=True)
def base():
    write_model()


def preview(rows, **settings):
    data = write_rows("rows.jsonl", rows) if isinstance(rows, list) else rows
    return homespun.preview(model="base", data=data, **settings)


def answers(result):
    return [(example.label, example.trained_text.removesuffix(END)) for example in result.examples]


def open_rows(kind, rows, tokenizer=None):
    tokenizer = tokenizer or Tokenizer.open("base")
    options = DatasetOptions(256, READ_OPTIONS, "answers", {tokenizer.eos_id})
    return kind.open([Path(write_rows("rows.jsonl", rows))], tokenizer, options)


def sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


@pytest.mark.parametrize(
    ("row", "earlier"),
    [
        (PAIR, []),
        ({"prompt": [*EARLIER, ASK], "chosen": [GOOD], "rejected": [BAD]}, EARLIER),
        ({"chosen": [*EARLIER, ASK, GOOD], "rejected": [*EARLIER, ASK, BAD]}, EARLIER),
        ({"prompt": "Who?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]}, []),
        ({"prompt": "Who?", "chosen": json.dumps([GOOD]), "rejected": json.dumps([BAD])}, []),
        (
            {"instruction": "Who?", "input": "", "history": [["Hi", "Hello"]], "chosen": "Me.", "rejected": "You."},
            EARLIER,
        ),
        (
            {"conversations": [*map(sharegpt, [*EARLIER, ASK])], "chosen": sharegpt(GOOD), "rejected": sharegpt(BAD)},
            EARLIER,
        ),
        ({"question": "Who?", "Chosen_Response": "Me.", "Rejected_Response": "You."}, []),
        ({"messages": [*EARLIER, ASK, GOOD], "rejected_response": "You."}, EARLIER),
        ({"messages": [ASK, GOOD], "chosen": "Me.", "rejected": "You."}, []),
        (CHAT | {"rejected_response": "You."}, []),
        ({"chosen": "Who? Me.", "rejected": "Who? You."}, []),
        (
            {
                side: f"\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Who?\n\nAssistant: {PAIR[side]}"
                for side in ("chosen", "rejected")
            },
            EARLIER,
        ),
    ],
)
def test_every_shape_of_pair_gives_the_same_chats(row, earlier):
    result = preview([row])
    assert (result.objective, result.unused_columns) == ("dpo", {})
    assert answers(result) == [("chosen", "Me."), ("rejected", "You.")]
    as_chats = preview([{"messages": [*earlier, ASK, answer]} for answer in (GOOD, BAD)])
    assert [example.text for example in result.examples] == [example.text + "\n" for example in as_chats.examples]


@pytest.mark.parametrize("conversational", [True, False])
def test_the_tokens_equal_trls(conversational):
    """TRL gives strings no chat template, and so does a template that adds nothing but the end token."""
    import datasets
    import transformers
    import trl

    if conversational:
        rows = [
            {"prompt": [*EARLIER, ASK], "chosen": [GOOD], "rejected": [assistant("\nNot me, but you.")]},
            {"prompt": [{"role": "system", "content": "Be brief."}, ASK], "chosen": [BAD], "rejected": [GOOD]},
        ]
    else:
        rows = [{"prompt": "The sky is", "chosen": " blue.", "rejected": " the sea."}]
        write_model(
            "base", "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}"
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    arguments = SimpleNamespace(dataset_num_proc=None, max_length=None)
    trainer = SimpleNamespace(_tokenizer=tokenizer)
    theirs = trl.DPOTrainer._prepare_dataset(trainer, datasets.Dataset.from_list(rows), tokenizer, arguments, "train")

    ours = open_rows(PAIRS, rows)
    assert ours.prompt_lengths().tolist() == [len(row["prompt_ids"]) for row in theirs]
    for example in ours.examples(range(len(rows))):
        row = theirs[example.source]
        answer = row[("chosen_ids", "rejected_ids")[example.branch]]
        assert [*example.inputs, example.targets[-1]] == row["prompt_ids"] + answer
        assert example.targets[example.targets != IGNORE_INDEX].tolist() == answer


def test_an_answer_may_have_reasoning_and_call_tools():
    call = assistant("") | {"tool_calls": [{"name": "look", "arguments": {"at": "door"}}]}
    chosen = [call, {"role": "tool", "content": "A mirror"}, GOOD | {"reasoning_content": "So it is I."}]
    row = {"prompt": [ASK], "chosen": chosen, "rejected": [BAD], "tools": [{"name": "look"}]}
    with_tools, without = preview([row], chat_template="plain").examples
    assert all(part in with_tools.trained_text for part in ("door", "So it is I.", "Me."))
    assert "A mirror" in with_tools.text and "A mirror" not in with_tools.trained_text
    assert "look" in without.text and "look" not in without.trained_text


@pytest.mark.slow
def test_both_answers_see_the_same_images_however_they_must_shrink():
    from vision_support import typed, write_vision_model

    shutil.rmtree("base")
    write_vision_model()
    prompt = typed("", "What is", None)[:1]
    row = {"prompt": prompt, "chosen": "wool.", "rejected": "flax " * 8, "images": ["data/a.png"]}
    whole = preview([row])
    shrunk = preview([row], seq_len=whole.examples[1].tokens - 1)
    chosen, rejected = (example.text.removesuffix(example.trained_text) for example in shrunk.examples)
    assert chosen == rejected
    assert 0 < shrunk.image_tokens < whole.image_tokens


def test_rows_in_memory():
    import pandas

    frame = pandas.DataFrame([CHAT | {"label": True}, CHAT | {"completion": "You.", "label": False}])
    assert answers(homespun.preview(model="base", data=frame)) == [("good", "Me."), ("bad", "You.")]
    assert answers(homespun.preview(model="base", data=[PAIR])) == [("chosen", "Me."), ("rejected", "You.")]


def test_each_answer_may_have_a_column_of_reasoning():
    result = preview([PAIR | {"chosen_reasoning": "So it is I.", "reasoning": "The first is true."}])
    assert ["So it is I." in example.trained_text for example in result.examples] == [True, False]
    assert list(result.unused_columns) == ["reasoning"]


def test_a_folder_with_chats_too_gives_its_pairs_only_when_asked():
    Path("both").mkdir()
    write_rows("both/chats.jsonl", [CHAT])
    write_rows("both/pairs.jsonl", [PAIR] * 3)
    assert [preview("both", objective=objective).read for objective in (None, "dpo", "kto")] == [1, 3, 3]


def test_pairs_that_show_no_preference_are_dropped_and_counted():
    long = "so very long " * 30
    rows = [
        PAIR,
        PAIR | {"rejected": "Me."},
        PAIR | {"rejected": " "},
        PAIR | {"chosen": None, "rejected": "You."},
        PAIR | {"chosen": long + "Me.", "rejected": long + "You."},
        PAIR | {"prompt": long},
        PAIR | {"rejected": long},
        {"chosen": [ASK, GOOD], "rejected": [user("Why?"), BAD]},
        PAIR | {"prompt": ""},
    ]
    result = preview(rows, seq_len=48)
    assert (result.kept, result.cut) == (2, 1)
    assert result.reasons == {
        "the two answers are equal": 1,
        "an empty answer": 2,
        "the two answers are equal within seq_len 48": 1,
        "answer cut off by seq_len 48": 1,
        "cut to seq_len 48": 1,
        "the two answers have different prompts": 1,
        "no prompt": 1,
    }


def test_other_column_names_in_a_table():
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Ask", "Better", "Worse", "Stars"], ["Who?", "Me.", "You.", "no"]])
    with pytest.raises(homespun.InputError, match="--columns prompt=ask,chosen=better,rejected=worse"):
        preview("rows.csv")
    pairs = preview("rows.csv", columns="prompt=ask,chosen=better,rejected=worse")
    assert answers(pairs) == [("chosen", "Me."), ("rejected", "You.")]
    assert list(pairs.unused_columns) == ["stars"]
    assert answers(preview("rows.csv", columns="prompt=ask,completion=worse,label=stars")) == [("bad", "You.")]


def test_a_prompt_under_an_unknown_name_is_not_guessed_from_the_answers():
    with pytest.raises(homespun.InputError, match=r"line 1: the pair has no prompt .*--columns prompt=NAME"):
        preview([{"ask": "Who is it?", "chosen": "It is me.", "rejected": "It is you."}])


@pytest.mark.parametrize(
    ("good", "bad"),
    [(True, False), ("TRUE", "false"), (1, 0), (1.0, -1), (" Yes", "no"), ("good", "BAD"), ("👍", "👎")],
)
def test_labels_as_people_write_them(good, bad):
    result = preview([CHAT | {"label": good}, CHAT | {"label": None}, CHAT | {"completion": "You.", "label": bad}])
    assert answers(result) == [("good", "Me."), ("bad", "You.")]
    assert (result.objective, result.labels) == ("kto", {"good": 1, "bad": 1})
    assert (result.reasons, result.unused_columns) == ({"no label": 1}, {})


def test_an_unknown_label_is_an_error():
    with pytest.raises(homespun.InputError, match="line 2: `label` is 'meh', and should be true or false"):
        preview([CHAT | {"label": label} for label in ("good", "meh", "bad")])


@pytest.mark.parametrize(
    "rows",
    [
        [CHAT | {"label": label} for label in (1, 2, 3)],
        [CHAT | {"label": label} for label in ("yes", "no", "maybe")],
        [CHAT | {"completion": f"{label.title()}, it is.", "label": label} for label in ("yes", "no")],
        [CHAT | {"completion": label, "label": label} for label in ("good", "bad")],
        [{"question": "Who?", "answer": "Me.", "label": label} for label in (1, 0)],
    ],
)
def test_a_label_that_may_be_a_class_is_an_unused_column(rows):
    result = preview(rows)
    assert (result.objective, list(result.unused_columns)) == ("sft", ["label"])


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ([{"messages": [*EARLIER, ASK, answer], "label": answer is GOOD} for answer in (GOOD, BAD)], {}),
        ([{"prompt": [*EARLIER, ASK], "completion": [answer], "label": answer is GOOD} for answer in (GOOD, BAD)], {}),
        ([{"instruction": "Who?", "output": text, "kto_tag": text == "Me."} for text in ("Me.", "You.")], {}),
        (
            [{"question": "Who?", "answer": text, "label": int(text == "Me.")} for text in ("Me.", "You.")],
            {"objective": "kto"},
        ),
        ([PAIR], {"objective": "kto"}),
    ],
)
def test_every_shape_of_labelled_answer(rows, settings):
    assert answers(preview(rows, **settings)) == [("good", "Me."), ("bad", "You.")]


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ([PAIR], {"objective": "sft"}),
        ([PAIR], {"columns": "completion=chosen"}),
        ([{"prompt": "Who?", "chosen": "Me."}], {"objective": "sft"}),
        ([CHAT | {"label": True}, CHAT | {"completion": "You.", "label": False}], {"objective": "sft"}),
    ],
)
def test_sft_learns_only_the_preferred_answers(rows, settings):
    result = preview(rows, **settings)
    assert (result.objective, answers(result)) == ("sft", [(None, "Me.<|im_end|>")])


@pytest.mark.parametrize("first", [{"question": "Who?", "answer": "Me."}, {"text": "Who?"}])
@pytest.mark.parametrize("row", [PAIR, CHAT | {"label": False}, {"input": "Who?", "output": "You.", "kto_tag": False}])
def test_a_preference_among_other_rows_is_refused_even_if_bad_rows_are_skipped(first, row):
    with pytest.raises(homespun.InputError, match=r"rows\.jsonl, line 2: this row is preference data"):
        preview([first, row], skip_bad_rows=True)


def test_a_bad_answer_is_no_reference():
    path = Path(write_rows("rows.jsonl", [PAIR, CHAT | {"label": "good"}, CHAT | {"label": "bad"}]))
    assert [row.reference for row in read_prompts([path], READ_OPTIONS, RowStats())] == [GOOD, GOOD, None]


def test_eval_scores_the_chosen_answers():
    of_pairs = homespun.eval(run="base", data=write_rows("pairs.jsonl", [PAIR]))
    assert of_pairs == homespun.eval(run="base", data=write_rows("chats.jsonl", [CHAT]))


def test_a_source_finds_its_row_and_its_label_in_either_split():
    tokenizer = Tokenizer.open("base")
    rows = [PAIR | {"prompt": f"Who is {number}?"} for number in range(30)]

    def text(example):
        return tokenizer.decode(example.inputs.tolist())

    for pairs in open_rows(PAIRS, rows).hold_out(500, tokenizer, FINETUNING_SPLIT):
        step = pairs.step(1, batch_size=3, seed=0)
        assert [example.branch for example in step] == [0, 1] * 3
        sources = [example.source for example in step[::2]]
        assert [text(example) for example in pairs.examples(sources)] == [text(example) for example in step]
        assert pairs.tokens == sum(len(example.inputs) for part in pairs.in_order(7) for example in part)

    for labelled in open_rows(LABELLED, rows).hold_out(500, tokenizer, FINETUNING_SPLIT):
        assert labelled.labels.tolist() == [True, False] * (len(labelled) // 2)
        assert all(labelled.labels[example.source] == ("Me." in text(example)) for example in labelled.step(1, 6, 0))


def test_the_command_shows_both_answers(cli):
    write_rows("pairs.jsonl", [PAIR, PAIR])
    _, output, _ = cli("preview", "--model", "base", "--data", "pairs.jsonl")
    assert "example 2, chosen" in output and "example 2, rejected" in output
    assert f"[[Me.{END}]]" in output and f"[[You.{END}]]" in output
