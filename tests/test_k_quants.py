"""q4_k_m, q5_k_m and q6_k: the files of llama.cpp's real quantizer, and what happens when that goes wrong."""

import os
import re
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from chat_support import tune, write_chats, write_model
from llama_cpp_support import find_program, llama_cpp_knows, logits_in_llama_cpp, write_family

import homespun
from homespun.exporters import k_quants
from homespun.exporters.verification import read_back
from homespun.inference.loading import load_engine
from homespun.loading.sources import open_model

PROMPT = " The weaver cards wool. Our dyer folds flax."
WIDE = {"hidden_size": 256, "intermediate_size": 256}  # the shortest rows that a K-quant can have


@pytest.fixture
def quantizer():
    return find_program("quantize")


def export(source="base", dtype="q4_k_m"):
    return homespun.export(source, "exports/out", format="gguf", dtype=dtype)


def tensor_types(folder):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(folder / "model.gguf").tensors}


def assert_nothing_is_left():
    assert list(Path("exports").glob("*")) == []


def around_quantizer(monkeypatch, before=lambda folder: None, after=lambda folder: None):
    quantize = k_quants._quantize

    def wrapped(quantizer, folder, dtype):
        before(folder)
        quantize(quantizer, folder, dtype)
        after(folder)

    monkeypatch.setattr(k_quants, "_quantize", wrapped)


def error_of_reading_back(folder):
    """How far llama.cpp's logits are from those of the file as Homespun reads it, as a share of their spread."""
    model = read_back(open_model("base"), folder, "gguf")
    ours = load_engine(model, "cpu").start_generation().extend(model.tokenizer.encode(PROMPT))
    return np.std(logits_in_llama_cpp(folder, PROMPT) - ours) / np.std(ours)


@pytest.mark.parametrize(
    ("dtype", "main_type", "bits"), [("q4_k_m", "Q4_K", 4.5), ("Q5_K_M", "Q5_K", 5.5), ("q6_K", "Q6_K", 6.5625)]
)
def test_the_file_has_its_types_and_says_its_bits(dtype, main_type, bits, quantizer, caplog):
    write_model(**WIDE)
    folder = export(dtype=dtype)
    assert [path.name for path in folder.glob("*.gguf")] == ["model.gguf"]
    types = tensor_types(folder)
    assert types["blk.0.ffn_up.weight"] == main_type
    assert set(types.values()) == {main_type, "Q6_K", "F32"}
    assert bits < folder.bits_per_weight < bits + 0.7
    assert f"{folder.bits_per_weight:.2f} bits per weight" in (folder / "README.md").read_text()
    assert "multiple of 256" not in caplog.text
    assert folder.gain is None  # it is a model, and no run


def test_rows_that_do_not_divide_are_named(quantizer, caplog):
    write_model(intermediate_size=72)
    types = tensor_types(export())
    assert (types["blk.0.ffn_up.weight"], types["blk.0.ffn_down.weight"]) == ("Q5_0", "F16")
    assert "in rows of 64 or 72. llama.cpp stored those in other types (f16, q5_0, q8_0)" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma3", "gemma4-small", "lfm2", "lfm3", "phi3", "smollm3"])
def test_llama_cpp_computes_the_file_as_it_is_read_back(name, quantizer):
    if name == "lfm3" and not llama_cpp_knows("lfm3"):
        pytest.skip("this llama.cpp is older than LFM3")
    write_family(name)
    folder = export()
    kept_whole = [kind for tensor, kind in tensor_types(folder).items() if "gate_inp" in tensor or "conv1d" in tensor]
    assert set(kept_whole) <= {"F32"}
    assert error_of_reading_back(folder) < 0.1  # llama.cpp also rounds each product's input to 8 bits


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-moe"])
def test_stacks_of_experts_take_k_quants(name, quantizer):
    write_family(name, hidden_size=256, initializer_range=0.02)
    folder = export(dtype="q6_k")
    assert {kind for tensor, kind in tensor_types(folder).items() if "up_exps" in tensor} == {"Q6_K"}
    assert error_of_reading_back(folder) < 0.2


def test_without_the_quantizer_nothing_is_begun(monkeypatch, cli):
    write_model()
    monkeypatch.setenv("LLAMA_CPP_BIN", "nowhere")
    monkeypatch.setenv("PATH", "nowhere")
    status, _, err = cli("export", "--run", "base", "--out-path", "new/out", "--format", "gguf", "--dtype", "q4_k_m")
    assert status == 2
    assert "brew install llama.cpp" in err
    assert not Path("new").exists()


def test_the_path_is_searched_too(quantizer, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP_BIN", "nowhere")
    monkeypatch.setenv("PATH", f"{Path(quantizer).parent}{os.pathsep}{os.environ['PATH']}")
    assert k_quants.find_quantizer("q6_k").samefile(quantizer)


def test_the_disk_must_hold_both_files(quantizer, monkeypatch):
    parameters = write_model(**WIDE).num_parameters()
    monkeypatch.setattr("homespun.exporters.gguf_file.free_space", lambda folder: int(2.3 * parameters))
    with pytest.raises(homespun.InputError, match="of disk"):
        export()
    assert_nothing_is_left()
    export(dtype="float16")


def test_the_quantizers_own_error_is_quoted(quantizer, monkeypatch):
    write_model()
    around_quantizer(monkeypatch, before=lambda folder: os.truncate(folder / k_quants.UNQUANTIZED_NAME, 50_000))
    with pytest.raises(homespun.HomespunError, match=r"(?s)status 1.*failed to quantize"):
        export()
    assert_nothing_is_left()


def test_an_interrupt_ends_the_quantizer_and_leaves_nothing(quantizer, monkeypatch):
    write_model()
    started = []
    communicate = subprocess.Popen.communicate

    def interrupt(process, *arguments, **keywords):
        if process.args[0] != quantizer:
            return communicate(process, *arguments, **keywords)
        started.append(process)
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess.Popen, "communicate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export()
    assert started[0].poll() is not None
    assert_nothing_is_left()


@pytest.mark.parametrize(("dtype", "outlier"), [("q4_k_m", 20), ("q5_k_m", 45), ("q6_k", 90)])
def test_an_outlier_in_every_block_is_within_the_bound(dtype, outlier, quantizer, caplog):
    def stretch(model):
        weight = model.model.layers[1].mlp.up_proj.weight.data.normal_(std=0.002)
        weight[:, ::32], weight[:, 16::32] = 0.002 * outlier, -0.002 * outlier

    write_model(change=stretch, **WIDE)
    with caplog.at_level("INFO", "homespun"):
        export(dtype=dtype)
    largest, bound = map(float, re.search(r"largest error is ([\d.]+)% .* up to (\d+)%", caplog.text).groups())
    assert 0.7 * bound < largest < bound
    assert "allowed" not in caplog.text


def test_one_wrong_tensor_is_found(quantizer, monkeypatch):
    def swap_rows(folder):
        tensors = gguf.GGUFReader(folder / "model.gguf", "r+").tensors
        rows = next(tensor.data for tensor in tensors if tensor.name == "blk.1.attn_k.weight")
        rows[:8] = rows[:8][::-1].copy()

    write_model(**WIDE)
    around_quantizer(monkeypatch, after=swap_rows)
    with pytest.raises(homespun.HomespunError, match=r"layers\.1\.self_attn\.k_proj\.weight differs"):
        export()
    assert_nothing_is_left()


@pytest.mark.parametrize("dtype", ["float16", "q4_k_m"])
def test_a_weight_beyond_float16_is_refused(dtype, quantizer):
    write_model(change=lambda model: torch.nn.init.constant_(model.model.layers[1].mlp.up_proj.weight[0, :1], -1e5))
    with pytest.raises(homespun.HomespunError, match=r"up_proj\.weight has a weight of size 1e\+05"):
        export(dtype=dtype)
    assert_nothing_is_left()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "mlx:cpu"])
def test_a_streamed_check_and_report_give_the_same(device, quantizer):
    write_model()
    tune(data=write_chats(), val_data=write_chats("val.jsonl", 4), lr=0.01, eval_every=0)
    streamed = homespun.export("run", "streamed", format="gguf", dtype="q5_k_m", device=device, offload="on")
    whole = export("run", "q5_k_m")
    assert sorted(os.listdir(streamed)) == sorted(os.listdir(whole))
    for figure in ("base", "run", "export"):
        assert getattr(streamed.gain, figure) == pytest.approx(getattr(whole.gain, figure), abs=1e-3)


def as_usually_initialized(model):
    for matrix in (parameter for parameter in model.parameters() if parameter.ndim > 1):
        torch.nn.init.normal_(matrix, std=0.02)


@pytest.mark.slow
def test_a_qlora_fine_tune_is_not_rounded_back_to_its_base(quantizer, caplog):
    """On the 4-bit base, about half of it would be."""
    write_model(change=as_usually_initialized, **WIDE)
    tuning = {"data": write_chats(), "val_data": write_chats("val.jsonl", 12), "steps": 6, "lr": 5e-4, "eval_every": 0}
    tune(method="qlora", **tuning)
    with caplog.at_level("INFO", "homespun"):
        gain = export("run").gain
    assert "merged into the original base" in caplog.text
    assert gain.kept > 0.85

    homespun.export("base", "four-bits", format="mlx", quant_bits=4)
    tune("on-four-bits", model="four-bits", **tuning)
    with pytest.raises(homespun.HomespunError, match="round away"):
        homespun.export("on-four-bits", "refused", format="gguf", dtype="q4_k_m")
    assert homespun.export("on-four-bits", "six-bits", format="gguf", dtype="q6_k").gain.kept > 0.85


@pytest.mark.parametrize(
    ("method", "lr", "given"), [("lora", 1e-2, "F16"), ("lora", 1e-6, "F32"), ("full", 1e-6, "F32")]
)
def test_a_faint_fine_tune_reaches_the_quantizer_in_float32(method, lr, given):
    write_model(change=lambda model: model.half().float())
    write_chats()
    tune(method=method, steps=2, lr=lr, eval_every=0)
    k_quants._write_unquantized(open_model("run"), Path("model.gguf"), "q4_k_m")
    assert tensor_types(Path())["blk.0.ffn_up.weight"] == given
