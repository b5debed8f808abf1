"""GGUF files, also in real llama.cpp; quantized models in mlx-lm; and the model card."""

import contextlib
import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import yaml
from chat_support import CHATML, FACT, QUESTION, teach, write_model
from llama_cpp_support import answer_in_llama_cpp, greedy_ids_in_llama_cpp, ids_in_llama_cpp, prompt_from_modelfile
from support import column, train, write_corpus, write_rows
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import homespun
from homespun.data.chat_template import ChatTemplate
from homespun.data.formats import Chat
from homespun.inference.loading import load_engine
from homespun.loading.sources import open_model

AWKWARD_TEXT = "The weaver's  1234567 café\n\n\n  naïve 🧶 漢字\twool. I'LL spin!"
PROMPT = "The weaver cards wool. Our dyer folds flax. A spinner"
CHAT = Chat([{"role": "user", "content": QUESTION}])
# Norms are always F32, and a matrix whose rows are not whole blocks of 32 is F16 in place of Q8_0.
TENSOR_TYPES = {"f16": {"F16", "F32"}, "q8_0": {"Q8_0", "F16", "F32"}, "float32": {"F32"}}


def our_ids(text):
    tokenizer = open_model("run").tokenizer
    return tokenizer.bos_ids + tokenizer.encode(text)


def our_logits(model, ids):
    return load_engine(open_model(model), "cpu").start_generation().extend(ids)


def tensor_types(folder):
    return {tensor.tensor_type.name for tensor in gguf.GGUFReader(folder / "model.gguf").tensors}


def train_with_published_tokenizer(kind):
    """The tokenizer is built like GPT-2's, SmolLM's or a SentencePiece one, or does not split text at all."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=kind == "sentencepiece"))
    special_tokens = ["<unk>", "<s>", "</s>"]
    if kind == "sentencepiece":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        options = {"special_tokens": special_tokens + [f"<0x{byte:02X}>" for byte in range(256)]}
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind != "unsplit")
        tokenizer.decoder = decoders.ByteLevel()
        options = {"special_tokens": special_tokens, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    if kind == "smollm":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), tokenizer.pre_tokenizer])
    trainer = trainers.BpeTrainer(vocab_size=320, show_progress=False, **options)
    tokenizer.train_from_iterator([PROMPT, AWKWARD_TEXT[:24]] * 3, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])

    definition = json.loads(tokenizer.to_str())
    del definition["added_tokens"][len(special_tokens) :]  # in published files, byte tokens are ordinary ones
    Path("tokenizer.json").write_text(json.dumps(definition))
    train(tokenizer="tokenizer.json", vocab_size=None, steps=1)


@pytest.fixture(scope="module")
def run_to_quantize(tmp_path_factory):
    """Its MLP's rows divide into groups of 32 and not of 64, unlike its other matrices'."""
    with contextlib.chdir(tmp_path_factory.mktemp("quantize")):
        write_corpus("corpus.jsonl")
        train(steps=20, width=64, mlp_width=96, attention_bias=True)
        return Path("runs/run").resolve()


def test_a_gguf_export_has_its_types_template_and_stop():
    write_model(intermediate_size=72)
    path = homespun.export("base", "out", format="gguf", dtype="q8_0")
    assert tensor_types(path) == TENSOR_TYPES["q8_0"]
    assert prompt_from_modelfile(path, CHAT.messages) == ChatTemplate(open_model("base").tokenizer).render_prompt(CHAT)
    assert 'PARAMETER stop "<|im_end|>"' in (path / "Modelfile").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        ("f16", {"special_tokens": "bos=<s>,eos=</s>"}),
        ("q8_0", {"mlp_width": 72}),
        ("float32", {"tie_embeddings": False, "attention_bias": True, "mlp_bias": True, "rope_theta": 500_000}),
        ("float32", {"rope_scaling": "linear", "rope_factor": 4}),
        ("float32", {"rope_scaling": "llama3", "rope_factor": 4}),
        ("float32", {"rope_scaling": "yarn", "rope_factor": 4}),
    ],
    ids=str,
)
def test_llama_cpp_gives_the_same_ids_and_text(dtype, settings):
    # One continuation is by far the likeliest, so that rounding cannot tip the choice.
    write_rows("corpus.jsonl", [{"text": f"{PROMPT} spins soft café silk, and folds it away. " * 3}] * 20)
    train(steps=50, lr=0.02, vocab_size=330, eval_every=0, **settings)
    path = homespun.export("run", "out", format="gguf", dtype=dtype)
    assert tensor_types(path) == TENSOR_TYPES[dtype]
    assert ids_in_llama_cpp(path, AWKWARD_TEXT) == our_ids(AWKWARD_TEXT)
    ours = homespun.generate("run", PROMPT, temperature=0, max_tokens=12).strip()
    assert ours
    theirs = greedy_ids_in_llama_cpp(path, PROMPT, 12)[len(our_ids(PROMPT)) :]
    assert open_model("run").tokenizer.decode(theirs).strip().startswith(ours)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "sizes"), [("llama", {}), ("qwen2", {}), ("qwen3", {"head_dim": 16})], ids=str)
def test_a_fine_tune_keeps_its_template_and_stop(family, sizes):
    write_model(family=family, **sizes)
    teach()
    path = homespun.export("run", "out", format="gguf")
    template = ChatTemplate(open_model("run").tokenizer)
    prompt = prompt_from_modelfile(path, CHAT.messages)
    assert prompt == template.render_prompt(CHAT)
    assert 'PARAMETER stop "<|im_end|>"' in (path / "Modelfile").read_text()
    assert ids_in_llama_cpp(path, prompt) == template.encode_prompt(CHAT)
    answer = answer_in_llama_cpp(path, QUESTION, 40).splitlines()[-1]
    assert len(answer) > 10
    assert FACT.startswith(answer)


@pytest.mark.parametrize(
    "kind",
    ["sentencepiece", pytest.param("gpt2", marks=pytest.mark.slow), pytest.param("smollm", marks=pytest.mark.slow)],
)
def test_other_tokenizers_convert(kind):
    train_with_published_tokenizer(kind)
    path = homespun.export("run", "out", format="gguf")
    assert ids_in_llama_cpp(path, AWKWARD_TEXT) == our_ids(AWKWARD_TEXT)


def write_sentencepiece_model(scheme, template):
    """`scheme` says where Metaspace puts a space. With None a normalizer puts it, as in older files."""
    write_model(template=template, end="<|im_end|>")
    specials = ["<unk>", "<s>", "<|im_start|>", "<|im_end|>"]
    pieces = specials + [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "W", "u", "▁W", "▁u"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "W"), ("▁", "u")], byte_fallback=True))
    if scheme:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(specials)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save("base/tokenizer.json")


@pytest.mark.parametrize("template", [None, CHATML, "{{ bos_token }}" + CHATML], ids=["text", "chat", "chat-with-bos"])
@pytest.mark.parametrize("scheme", [None, "first", "always", "never"])
def test_llama_cpp_puts_spaces_and_bos_where_training_does(scheme, template, caplog):
    write_sentencepiece_model(scheme, template)
    path = homespun.export("base", "out", format="gguf")
    tokenizer = open_model("base").tokenizer
    if template:
        expected = ChatTemplate(tokenizer).encode_prompt(CHAT)
        assert ids_in_llama_cpp(path, prompt_from_modelfile(path, CHAT.messages)) == expected
    else:
        assert ids_in_llama_cpp(path, QUESTION) == tokenizer.bos_ids + tokenizer.encode(QUESTION)
    assert "differ from training" not in caplog.text


def test_spaces_that_llama_cpp_cannot_match_are_named(caplog):
    write_sentencepiece_model("first", "Chat: " + CHATML)
    homespun.export("base", "out", format="gguf")
    assert "differ from training" in caplog.text


def test_a_bos_that_only_the_template_writes_is_the_files_bos():
    write_model(template="{{ bos_token }}" + CHATML)
    fields = gguf.GGUFReader(homespun.export("base", "out", format="gguf") / "model.gguf").fields
    assert fields["tokenizer.ggml.bos_token_id"].contents() == 299
    assert not fields["tokenizer.ggml.add_bos_token"].contents()


def test_yarn_options_that_gguf_would_lose_are_refused():
    write_model(rope_parameters={"rope_type": "yarn", "factor": 4.0, "attention_factor": 2.0, "rope_theta": 1e4})
    with pytest.raises(homespun.InputError, match="as GGUF"):
        homespun.export("base", "out", format="gguf")


def test_the_current_folder_is_never_replaced(run_to_quantize, monkeypatch):
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    for out_path in (".", "..", Path.cwd()):
        with pytest.raises(homespun.InputError, match="current folder"):
            homespun.export(run_to_quantize, out_path)


def test_a_pre_tokenizer_that_llama_cpp_lacks_is_refused():
    train_with_published_tokenizer("unsplit")
    with pytest.raises(homespun.InputError, match="tokenize differently"):
        homespun.export("run", "out", format="gguf")
    assert not Path("out").exists()


@pytest.mark.mlx
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_export_loads_in_mlx_lm(bits, run_to_quantize):
    import mlx.core as mx
    import mlx_lm

    path = homespun.export(run_to_quantize, "out", format="mlx", quant_bits=bits, dtype="float32")
    model, tokenizer = mlx_lm.load(str(path))
    down_proj = model.layers[0].mlp.down_proj
    assert (down_proj.bits, down_proj.group_size) == (bits, 32)
    ids = tokenizer.encode(PROMPT)
    logits = np.array(model(mx.array([ids]))[0, -1])
    np.testing.assert_allclose(logits, our_logits(path, ids), atol=1e-3)
    assert np.corrcoef(logits, our_logits(run_to_quantize, ids))[0, 1] > 1 - 0.3 / 2**bits


def test_quantizing_a_qlora_run_like_its_base_is_refused():
    write_model()
    teach(method="qlora", steps=2, lr=1e-3)
    with pytest.raises(homespun.HomespunError, match="round away"):
        homespun.export("run", "four", format="mlx", quant_bits=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "onnx"}, "format cannot be onnx"),
        ({"dtype": "int8"}, "dtype cannot be int8"),
        ({"dtype": "q8_0"}, "only for --format gguf"),
        ({"quant_bits": 4}, "only for --format mlx"),
        ({"format": "mlx", "quant_bits": 3}, "Use 4 or 8"),
        ({"format": "adapter", "dtype": "f16"}, "always float32"),
        ({"format": "adapter"}, "has no adapters"),
    ],
    ids=str,
)
def test_impossible_options_are_refused(options, message, run_to_quantize):
    with pytest.raises(homespun.InputError, match=message):
        homespun.export(run_to_quantize, "out", **options)
    assert not Path("out").exists()


def test_the_model_card_has_settings_and_results_but_no_folders(tmp_path):
    train("[my] run", lr=0.007)
    card = (homespun.export("[my] run", "out") / "README.md").read_text()
    assert yaml.safe_load(card.split("---\n")[1])["library_name"] == "transformers"
    assert r"# \[my\] run" in card
    assert "lr: 0.007" in card
    assert "corpus.jsonl" in card
    assert f"{column('[my] run', 'val_loss')[-1]:.4f}" in card
    assert "| Tokens | 768 |" in card
    assert str(tmp_path) not in card
