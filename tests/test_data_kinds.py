"""The `Dataset` protocol, which every kind of data follows, and the tables of kinds and of row formats."""

from dataclasses import replace
from pathlib import Path

import pytest
from support import train, write_rows

import homespun
from homespun.data import formats, kinds
from homespun.data.batching import count_tokens, trained_tokens
from homespun.data.dataset import DatasetOptions, split_off_validation
from homespun.data.kinds import CHAT, TEXT, DataKind, detect_kind
from homespun.data.readers.rows import ReadOptions
from homespun.data.tokenizer_training import byte_tokenizer
from homespun.training.objective_choice import OBJECTIVES

TOKENIZER = byte_tokenizer()
READ_OPTIONS = ReadOptions(skip_bad_rows=False, columns={})
OPTIONS = DatasetOptions(seq_len=32, read_options=READ_OPTIONS, train_on="answers", stop_ids=())
TEXT_ROW = {"text": "wool"}
CHAT_ROW = {"prompt": "Who?", "completion": "wool"}


def write_file(rows, name="rows.jsonl"):
    return [Path(write_rows(name, rows))]


def open_rows(rows):
    files = write_file(rows)
    return detect_kind(files, READ_OPTIONS).open(files, TOKENIZER, OPTIONS)


def test_the_first_row_that_is_recognized_decides_the_kind():
    assert detect_kind(write_file([TEXT_ROW, CHAT_ROW]), READ_OPTIONS) is TEXT
    assert detect_kind(write_file([CHAT_ROW | TEXT_ROW]), READ_OPTIONS) is CHAT
    as_text = ReadOptions(skip_bad_rows=False, columns={"text": "title"})
    assert detect_kind(write_file([CHAT_ROW | {"title": "wool"}]), as_text) is TEXT

    files = write_file([{"title": "wool"}, CHAT_ROW])
    with pytest.raises(homespun.InputError, match="line 1: a row needs `text`, `messages`, or a prompt and an answer"):
        detect_kind(files, READ_OPTIONS)
    assert detect_kind(files, ReadOptions(skip_bad_rows=True, columns={})) is CHAT


@pytest.mark.parametrize("row", [TEXT_ROW, CHAT_ROW], ids=["text", "chat"])
def test_a_datasets_counts_agree_with_its_examples(row):
    data = open_rows([row] * 64)
    examples = [example for group in data.in_order(5) for example in group]
    assert len(data) == len(examples)
    assert data.tokens == count_tokens(examples)
    assert data.trained_tokens == trained_tokens(examples) == 64 * 5  # four bytes and an EOS
    assert data.trained_bytes == 64 * 4
    assert data.steps_for_tokens(3 * data.tokens, batch_size=2) == data.steps_for_epochs(3, batch_size=2)
    assert data.steps_for_epochs(3, batch_size=2) == 3 * len(data) // 2
    assert data.dry_run_examples() == []
    assert not any(data.image_refs_by_example())

    [shown] = data.preview(1)
    assert data.row_lengths().tolist() == [len(shown.ids)] * 64
    trained_ids = [token for token, trained in zip(shown.ids, shown.trained, strict=True) if trained]
    assert TOKENIZER.decode(trained_ids, special=True) == "wool<|endoftext|>"


def test_only_chats_differ_in_length():
    text = open_rows([TEXT_ROW])
    assert text.example_lengths() is None
    assert text.describe_batch(8) == "8 x 32 tokens"
    chats = open_rows([CHAT_ROW])
    assert chats.example_lengths().tolist() == [chats.tokens]
    assert chats.describe_batch(8) == "8 chats"


@pytest.mark.parametrize(("count", "train_count", "val_count"), [(19, 19, 19), (20, 19, 1)])
def test_chats_are_held_out_only_if_there_are_enough(count, train_count, val_count):
    kept, held_out = split_off_validation(open_rows([CHAT_ROW] * count), None, TOKENIZER, most=10**6)
    assert len(kept) == train_count
    assert len(held_out) == val_count


@pytest.mark.parametrize(("kind", "row"), [(TEXT, TEXT_ROW), (CHAT, CHAT_ROW)], ids=["text", "chat"])
def test_a_source_of_a_mixture_must_add_rows(kind, row):
    data = kind.open(write_file([row]) + write_file([], "empty.jsonl"), TOKENIZER, OPTIONS)
    with pytest.raises(homespun.InputError, match="gives second a weight, but it adds no rows"):
        data.with_mix(file_counts=[1, 2], sources=["first", "second"], weights=[1, 1])


def test_a_new_kind_needs_only_its_entries_in_the_tables(monkeypatch):
    def is_verse_row(row, read_options):
        return row.fields is not None and "verse" in row.fields

    def open_verse(files, tokenizer, options):
        read_options = ReadOptions(skip_bad_rows=False, columns={"text": "verse"})
        return TEXT.open(files, tokenizer, replace(options, read_options=read_options))

    verse = DataKind(name="verse", uses_chat_template=False, recognizes=is_verse_row, open=open_verse)
    monkeypatch.setattr(kinds, "KINDS", [verse, *kinds.KINDS])
    monkeypatch.setitem(OBJECTIVES, "sft", replace(OBJECTIVES["sft"], data_kinds=("verse",)))
    files = write_file([{"verse": "The weaver spins."}] * 50)
    assert detect_kind(files, READ_OPTIONS) is verse
    assert homespun.preview(data="rows.jsonl", tokenizer="bytes").examples[0].text == "The weaver spins.<|endoftext|>"
    assert train(data="rows.jsonl", tokenizer="bytes", vocab_size=None, steps=1).steps == 1


def test_a_new_row_format_needs_only_its_entries_in_the_tables(monkeypatch):
    def read_card(fields):
        return [{"role": "user", "content": fields["front"]}, {"role": "assistant", "content": fields["back"]}]

    flash_card = formats.RowFormat("a flash card", (("front",), ("back",)), read_card)
    monkeypatch.setattr(formats, "ROW_FORMATS", [*formats.ROW_FORMATS, flash_card])
    assert open_rows([{"front": "Who?", "back": "wool"}]).preview(1) == open_rows([CHAT_ROW]).preview(1)
