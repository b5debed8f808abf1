"""Each family's GGUF file in real llama.cpp, against transformers."""

import copy
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from chat_support import CHATML, tune, write_chats
from checkpoint_support import MULTIMODAL, reference
from family_support import FULL, MINISTRAL_ROPE, MODELS, SLIDING
from llama_cpp_support import greedy_ids_in_llama_cpp, logits_in_llama_cpp, save_as_base, write_family

import homespun
from homespun.exporters.gguf_file import write_gguf
from homespun.loading.sources import open_model

PROMPT = " The weaver cards wool. Our dyer folds flax. A spinner spins soft silk, 12 bolts of it." * 2  # past a chunk
# As a share of the logits' spread. llama.cpp's GELU is a table of float16, and the rest agrees to about 1e-6.
TOLERANCE = 2e-3
LINEAR = "linear_attention"
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
PLAIN = {"rope_type": "default", "rope_theta": 1e3}
HALF_TURNING = {"rope_type": "proportional", "rope_theta": 1e4, "partial_rotary_factor": 0.5}


def export(source="base", dtype="float32"):
    return homespun.export(source, dtype, format="gguf", dtype=dtype)


def prompt_ids():
    return torch.tensor([open_model("base").tokenizer.encode(PROMPT)])


@torch.no_grad()
def error_in_llama_cpp(folder, model):
    expected = model(prompt_ids(), use_cache=False).logits[0, -1].numpy()
    return np.std(logits_in_llama_cpp(folder, PROMPT) - expected) / np.std(expected)


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_transformers_logits(name):
    model = write_family(name)
    assert error_in_llama_cpp(export(), model) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_transformers_greedy_text_and_runs_q8_0(name):
    model = write_family(name)
    ids = prompt_ids()
    tokenizer = open_model("base").tokenizer
    stops = [tokenizer.specials["<|endoftext|>"], tokenizer.eos_id]
    expected = model.generate(ids, do_sample=False, max_new_tokens=12, suppress_tokens=stops)[0].tolist()
    assert greedy_ids_in_llama_cpp(export(), PROMPT, 12)[: len(expected)] == expected
    assert TOLERANCE < error_in_llama_cpp(export(dtype="q8_0"), model) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "qwen3.5",
            {"linear_num_value_heads": 6, "head_dim": 64, "rope_parameters": YARN | {"mrope_section": [6, 1, 1]}},
        ),
        ("gemma2", {"num_hidden_layers": 46, "layer_types": None, "head_dim": 8}),  # llama.cpp takes it for the 27B
        ("gemma3", {"num_hidden_layers": 4, "layer_types": [SLIDING, SLIDING, FULL, SLIDING], "rope_scaling": YARN}),
        ("gemma3", {"tie_word_embeddings": False, "final_logit_softcapping": None}),
        ("gemma4-small", {"rope_parameters": {SLIDING: PLAIN, FULL: HALF_TURNING | {"factor": 4.0}}}),
        ("gemma4-unified", {"rope_parameters": {SLIDING: PLAIN, FULL: PLAIN}, "final_logit_softcapping": None}),
        (
            "lfm3",
            {"use_sandwich_norm": False, "rope_parameters": {SLIDING: PLAIN, FULL: HALF_TURNING | {"factor": 4.0}}},
        ),
        ("phi4-longrope", {"original_max_position_embeddings": 256}),  # the short factors
        ("ministral3", {"rope_parameters": MINISTRAL_ROPE | {"mscale_all_dim": 0.5}}),
    ],
)
def test_llama_cpp_follows_other_configs(name, changes):
    model = write_family(name, **changes)
    assert error_in_llama_cpp(export(), model) < 3 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", MULTIMODAL)
def test_a_multimodal_model_exports_its_decoder(name, caplog):
    model = copy.deepcopy(reference(name))
    model.config.text_config.pad_token_id = 0  # Gemma 4 cannot run without one
    save_as_base(model)
    assert error_in_llama_cpp(export(), model) < TOLERANCE
    assert "text decoder alone" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-small"])
def test_a_fine_tune_is_the_same_in_llama_cpp_and_transformers(name, method):
    base = write_family(name, template=CHATML)
    write_chats()
    tune(method=method, steps=2, lr=0.01, eval_every=0)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(homespun.export("run", "hf"), attn_implementation="eager")
    folder = export("run")
    assert error_in_llama_cpp(folder, tuned) < TOLERANCE
    assert error_in_llama_cpp(folder, base) > 0.1
    assert error_in_llama_cpp(export("run", "float16"), tuned) < 0.05


def test_the_context_ends_at_a_window_that_llama_cpp_ignores(caplog):
    write_family("phi3", sliding_window=511)
    assert gguf.GGUFReader(export() / "model.gguf").fields["phi3.context_length"].contents() == 511
    assert "context ends at 511" in caplog.text


def test_a_tipped_router_does_not_refuse_a_good_export_but_wrong_experts_do(monkeypatch):
    """In float16, this model sends one of the prompt's last tokens to another expert."""
    write_family("qwen3.5-moe")
    assert (export(dtype="float16") / "model.gguf").exists()

    def with_experts_reversed(model, folder, dtype):
        write_gguf(model, folder, dtype)
        tensors = gguf.GGUFReader(folder / "model.gguf", "r+").tensors
        experts = next(tensor.data for tensor in tensors if tensor.name == "blk.1.ffn_down_exps.weight")
        experts[:] = experts[::-1].copy()

    monkeypatch.setattr("homespun.exporters.writer.write_gguf", with_experts_reversed)
    with pytest.raises(homespun.HomespunError, match="more than rounding to float16 explains"):
        homespun.export("base", "wrong", format="gguf", dtype="float16")


def test_routers_and_convolutions_are_never_rounded():
    write_family("qwen3.5-moe")
    types = {
        tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(export(dtype="q8_0") / "model.gguf").tensors
    }
    assert types["blk.0.ffn_gate_inp.weight"] == types["blk.0.ssm_conv1d.weight"] == "F32"
    assert types["blk.0.ffn_gate_exps.weight"] == types["blk.0.ssm_out.weight"] == "Q8_0"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3.5", {"layer_types": [LINEAR, FULL, FULL]}, "fixed interval"),
        ("qwen3.5", {"layer_types": [LINEAR] * 3}, "without any attention"),
        ("qwen3.5", {"linear_value_head_dim": 8}, "linear_value_head_dim"),
        ("qwen3-moe", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("qwen3-moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3-moe", {"attention_bias": True}, "attention_bias"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma2", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma3", {"layer_types": [FULL, SLIDING]}, "fixed interval"),
        ("gemma3", {"layer_types": [SLIDING, SLIDING]}, "lack sliding_attention or full_attention"),
        ("gemma4-small", {"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ("gemma4-small", {"rope_parameters": {SLIDING: HALF_TURNING, FULL: PLAIN}}, "RoPE in its sliding layers"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm3", {"use_attention_gate": False}, "use_attention_gate"),
        ("phi3", {"sliding_window": 12}, "sliding window of 12"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("ministral3", {"rope_parameters": MINISTRAL_ROPE | {"beta_fast": 8.0}}, "beta_fast"),
    ],
)
def test_a_config_that_llama_cpp_would_compute_otherwise_is_refused(name, changes, message):
    write_family(name, **changes)
    with pytest.raises(homespun.InputError, match=message):
        export()
    assert not Path("float32").exists()
