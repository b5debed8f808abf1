"""How much of a fine-tune's gain a quantized export keeps."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from chat_support import teach, tune, write_chats, write_model
from llama_cpp_support import EXACT, find_program
from preference_support import pairs, prefer
from support import column, train, write_rows

import homespun
from homespun.comparing import gain as measuring
from homespun.comparing.gain_summary import summarize
from homespun.data.batching import IGNORE_INDEX, Example
from homespun.exporters.verification import read_back
from homespun.hardware.devices import find_device
from homespun.loading.sources import open_model


def export(out_path="out", dtype="q8_0"):
    return homespun.export("run", out_path, format="gguf", dtype=dtype)


def tune_with_held_out_chats(**settings):
    write_model()
    write_chats()
    tune(val_data=write_chats("val.jsonl", 12), lr=0.01, **settings)


def summary_of(base, run, export):
    return summarize("loss", *(np.array(terms, float) for terms in (base, run, export)), True, "")


def test_the_losses_are_those_of_validation_and_reach_every_output(cli):
    tune_with_held_out_chats()
    status, out, err = cli(
        "export", "--run", "run", "--out-path", "out", "--format", "gguf", "--dtype", "q8_0", "--json"
    )
    assert status == 0, err
    gain = json.loads(out)["gain"]
    validated = column("run", "val_loss")
    assert (gain["base"], gain["run"]) == pytest.approx((validated[0], validated[-1]), abs=1e-4)
    assert 0 < abs(gain["export"] - gain["run"]) < 0.01
    assert gain["kept"] == pytest.approx((gain["base"] - gain["export"]) / (gain["base"] - gain["run"]))
    assert (gain["rows"], gain["held_out"]) == (12, True)
    assert "of the fine-tune's gain" in gain["summary"]
    assert gain["summary"] in err
    assert gain["summary"] in Path("out/README.md").read_text()
    assert export("plain", "float16").gain is None


def test_an_mlx_exports_loss_is_that_of_its_own_files():
    tune_with_held_out_chats(method="full")
    folder = homespun.export("run", "out", format="mlx", quant_bits=4)
    assert folder == Path("out")
    assert folder.gain.export == pytest.approx(homespun.eval("out", "val.jsonl").loss, abs=1e-4)
    assert folder.gain.export != pytest.approx(folder.gain.run, abs=1e-4)

    shutil.rmtree("base")
    gain = export("without-base").gain
    assert (gain.base, gain.kept) == (None, None)
    assert gain.run == pytest.approx(folder.gain.run)
    assert "base could not be scored" in gain.summary


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_preferences_are_measured_by_their_margin(objective):
    base = write_model()
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    rows = pairs(6)
    prefer(objective=objective, val_data=write_rows("val.jsonl", rows))

    @torch.no_grad()
    def mean_log_probability(row, side):
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(row[side][0]["content"] + "<|im_end|>\n")
        labels = torch.tensor([[-100] * len(prompt) + answer])
        return -base(torch.tensor([prompt + answer]), labels=labels).loss.item()

    gain = export().gain
    expected = np.mean([mean_log_probability(row, "chosen") - mean_log_probability(row, "rejected") for row in rows])
    assert gain.measure == "margin"
    assert gain.base == pytest.approx(expected, abs=1e-4)
    assert gain.run > gain.base
    assert gain.kept == pytest.approx(1, abs=0.1)


def test_changed_data_gives_a_reason_that_stays_off_the_card():
    tune_with_held_out_chats()
    write_chats("val.jsonl", 5)
    folder = export()
    assert "not measured" in folder.gain.summary
    assert "val.jsonl has changed" in folder.gain.summary
    assert folder.gain.export is None
    assert "Quantization" not in (folder / "README.md").read_text()


def test_prompts_alone_cannot_be_scored():
    write_model()
    rows = [{"prompt": f"The weaver {n}?", "answer": n} for n in range(4)]
    tune(data=write_rows("prompts.jsonl", rows), reward="number", steps=1, group_size=2, max_new_tokens=2, eval_every=0)
    assert "no answer to score" in export().gain.summary


def test_training_rows_are_called_that():
    write_model()
    teach(steps=2)
    gain = export().gain
    assert not gain.held_out
    assert "1 training row (the run held none out)" in gain.summary
    assert gain.kept is None


def test_a_pretrained_run_has_no_gain_and_its_measuring_is_bounded(monkeypatch, tmp_path):
    train(val_data="corpus.jsonl")
    whole = export().gain
    assert whole.run == pytest.approx(column("run", "val_loss")[-1], abs=1e-4)
    assert whole.base is None
    assert "no gain to keep" in whole.summary

    monkeypatch.setattr(measuring, "MAX_SECONDS", 0)
    monkeypatch.setattr(measuring, "MAX_BYTES_TO_TOKENIZE", 0)
    assert 0 < export("hurried").gain.rows < whole.rows
    monkeypatch.setenv("HOMESPUN_CACHE", str(tmp_path / "empty"))
    assert "would take long" in export("uncached").gain.summary
    monkeypatch.setattr(measuring, "MAX_BYTES_TO_TOKENIZE", 10**6)
    assert export("tokenized-again").gain.rows > 0


def test_only_a_gain_beyond_noise_is_shared_out():
    assert summary_of([5, 5, 5, 5], [4, 6, 3, 5], [4, 6, 3, 5]).kept is None
    assert summary_of([5, 5, 5, 5], [6, 6, 6, 6.1], [6, 6, 6, 6]).kept is None  # the run is worse
    assert summary_of([5, 5, 5, 5], [5, 5, 5, 5], [6, 6, 6, 6]).kept is None
    half = summary_of([5, 5, 5, 5], [3, 3, 3, 3], [4, 4, 3.5, 4.5])
    assert half.kept == 0.5
    assert half.kept_error == pytest.approx(3.18 * np.std([0, 0, 0.25, -0.25], ddof=1) / 2)
    assert "keeps 50.0%" in half.summary
    assert "more bits" in half.summary
    assert "keeps none" in summary_of([5, 5], [3, 3], [6, 6]).summary


@pytest.mark.slow
def test_the_files_loss_is_llama_cpps():
    """Its perplexity tool scores the second half of each context, so those tokens are scored here in the same way."""
    program = find_program("perplexity")
    write_model(hidden_size=256, intermediate_size=256)
    tune(data="corpus.jsonl", steps=10, lr=0.003, seq_len=64, eval_every=0)
    folder = export(dtype="q4_k_m")
    text = " ".join(json.loads(line)["text"] for line in Path("corpus.jsonl").read_text().splitlines())[:2000]
    Path("text.txt").write_text(text)
    command = [program, "-m", folder / "model.gguf", "-f", "text.txt", "-c", 64, "-b", 64, "--chunks", 8, *EXACT]
    for _ in range(5):  # a thread prints its log, and on a busy machine it may exit before the last line
        output = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=60, check=True)
        if perplexity := re.search(r"PPL = ([\d.]+)", output.stdout + output.stderr):
            break
    assert perplexity, output.stderr[-2000:]
    theirs = np.log(float(perplexity[1]))

    run = open_model("run")
    rows = []
    for ids in np.array(run.tokenizer.encode(text)[: 8 * 64], np.int32).reshape(8, 64):
        targets = np.where(np.arange(63) >= 32, ids[1:], IGNORE_INDEX)
        rows.append([measuring.Answer(Example(ids[:-1], targets), is_preferred=True)])
    scorer = measuring._Scorer(Path(), find_device("cpu"), "auto")
    in_file, unquantized = (
        np.sum(scorer.losses(model, rows)) / (8 * 31) for model in (read_back(run, folder, "gguf"), run)
    )
    assert abs(in_file - theirs) < 0.01 < abs(unquantized - theirs)
