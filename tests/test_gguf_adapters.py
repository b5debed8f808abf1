"""Adapters as GGUF, which real llama.cpp applies to its base. The reference is the merged model's file."""

from pathlib import Path

import gguf
import numpy as np
import pytest
from chat_support import CHATML, tune, write_chats, write_model
from llama_cpp_support import logits_in_llama_cpp, write_family

import homespun
from homespun.exporters import writer

PROMPT = " The weaver cards wool. Our dyer folds flax. A spinner spins soft silk."
TOLERANCE = 3e-3  # as a share of the logits' spread. llama.cpp's GELU is a table of float16


def adapt(name="run", **settings):
    write_chats()
    tune(name, **{"steps": 2, "lr": 0.02, "eval_every": 0, "lora_rank": 4, "lora_alpha": 12} | settings)


def assert_adapter_equals_merge():
    base = homespun.export("base", "base-gguf", format="gguf", dtype="float32")
    merged = logits_in_llama_cpp(homespun.export("run", "merged", format="gguf", dtype="float32"), PROMPT)
    adapter = homespun.export("run", "adapter", format="gguf-adapter")
    assert np.std(logits_in_llama_cpp(base, PROMPT, adapter=adapter) - merged) < TOLERANCE * np.std(merged)
    return np.std(logits_in_llama_cpp(base, PROMPT) - merged) / np.std(merged)


def test_llama_cpp_applies_the_adapters_of_a_run_and_its_parent():
    write_model()
    adapt("first", lora_targets="q_proj,down_proj")
    adapt(model="first", lora_targets="attention", lora_rank=2)
    assert assert_adapter_equals_merge() > 0.1
    modelfile = Path("adapter/Modelfile").read_text()
    assert "FROM ./base.gguf\n" in modelfile
    assert "ADAPTER ./adapter.gguf\n" in modelfile


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma2", "gemma4-small", "gemma4-moe", "lfm2", "lfm3", "phi3"])
def test_llama_cpp_applies_adapters_to_every_kind_of_matrix(name):
    write_family(name, template=CHATML)
    adapt()
    assert assert_adapter_equals_merge() > 0.1


def test_the_check_reads_the_files_own_values(monkeypatch):
    write_adapter = writer.write_gguf_adapter

    def write_with_wrong_alpha(model, folder):
        write_adapter(model, folder)
        field = gguf.GGUFReader(folder / "adapter.gguf", "r+").fields["adapter.lora.alpha"]
        field.parts[-1][0] = 4

    write_model()
    adapt()
    monkeypatch.setattr(writer, "write_gguf_adapter", write_with_wrong_alpha)
    with pytest.raises(homespun.HomespunError, match="logits differ"):
        homespun.export("run", "out", format="gguf-adapter")


def test_what_an_adapter_cannot_carry_is_said(caplog):
    write_model(template=None)
    with pytest.raises(homespun.InputError, match="has no adapters"):
        homespun.export("base", "out", format="gguf-adapter")
    adapt(method="qlora")
    with pytest.raises(homespun.InputError, match="only for --format gguf"):
        homespun.export("run", "out", format="gguf-adapter", dtype="q8_0")
    homespun.export("run", "out", format="gguf-adapter")
    assert "llama.cpp takes those from the base" in caplog.text
    assert "trained on a quantized copy" in caplog.text
