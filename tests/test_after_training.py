"""generate, eval, plot and export."""

import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from support import DEVICES, column, train, write_corpus

import homespun
from homespun.data.tokenizer import Tokenizer
from homespun.data.tokenizer_training import byte_tokenizer
from homespun.inference.detokenizer import Detokenizer
from homespun.inference.loading import load_engine
from homespun.inference.sampler import Sampler
from homespun.loading.sources import open_model

ARCHITECTURES = {
    "plain": {},
    "untied-with-biases": {"tie_embeddings": False, "attention_bias": True, "mlp_bias": True, "rope_theta": 500_000},
    "linear": {"rope_scaling": "linear", "rope_factor": 2},
    "llama3": {"rope_scaling": "llama3", "rope_factor": 2},
    "yarn": {"rope_scaling": "yarn", "rope_factor": 2},
}


@pytest.fixture(scope="module")
def saved_runs(tmp_path_factory):
    return tmp_path_factory.mktemp("saved") / "runs"


@pytest.fixture
def trained_run(saved_runs):
    """Puts a trained model in runs/run, validated on val.jsonl. Only the first test trains it."""
    write_corpus("val.jsonl", seed=5, documents=7)
    if saved_runs.exists():
        shutil.copytree(saved_runs, "runs")
    else:
        train(steps=40, lr=0.02, val_data="val.jsonl", eval_every=40)
        shutil.copytree("runs", saved_runs)


@pytest.mark.mlx
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_export_gives_the_same_logits_in_transformers_and_mlx_lm(architecture):
    import mlx.core as mx
    import mlx_lm

    train(steps=5, lr=0.06, eval_every=0, **ARCHITECTURES[architecture])
    path = homespun.export("run", "exported")
    model = open_model("run")
    text = "The weaver folds soft café silk. " * 30
    ids = model.tokenizer.encode(text)
    ours = load_engine(model, "cpu", "float32").start_generation().extend(ids)

    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not any(report.values())
    assert transformers.AutoTokenizer.from_pretrained(path).encode(text) == ids
    np.testing.assert_allclose(theirs(torch.tensor([ids])).logits[0, -1].detach(), ours, atol=1e-4)

    theirs, tokenizer = mlx_lm.load(str(path))
    assert tokenizer.encode(text) == ids
    np.testing.assert_allclose(np.array(theirs(mx.array([ids]))[0, -1]), ours, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_greedy_text_equals_transformers(device, trained_run, cli):
    path = homespun.export("run", "exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    prompt = tokenizer("The weaver", return_tensors="pt").input_ids
    ids = model.generate(prompt, do_sample=False, max_new_tokens=20, repetition_penalty=1.3)[0]
    expected = tokenizer.decode(ids, skip_special_tokens=True).removeprefix("The weaver")
    assert len(expected) > 4

    options = ["--temperature", 0, "--max-tokens", 20, "--repetition-penalty", 1.3, "--precision", "float32"]
    for run in ("run", path):
        status, out, _ = cli("generate", "--run", run, "--prompt", "The weaver", "--device", device, *options)
        assert (status, out) == (0, expected + "\n")


def test_a_seed_repeats_a_sample(trained_run):
    first, again, other = (homespun.generate("run", seed=seed, max_tokens=20) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 0),
        ("temperature", math.nan),
        ("top_p", 0),
        ("top_k", -1),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("seed", -1),
    ],
)
def test_a_sampling_option_out_of_range_is_refused_by_name(name, value):
    with pytest.raises(homespun.InputError, match=name):
        Sampler(**{name: value})


def stream_text(tokenizer, tokens, prompt=()):
    detokenizer = Detokenizer(tokenizer, prompt)
    pieces = [*map(detokenizer.add, tokens), detokenizer.finish()]
    return [piece for piece in pieces if piece]


def sentencepiece_tokenizer(scheme="always"):
    """As Llama 2's: a word begins with ▁, a text's first space is dropped, and other characters fall back to bytes."""
    pieces = ["</s>", "▁", "a", "▁a"] + [f"<0x{byte:02X}>" for byte in range(256)]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    if scheme:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:  # older files put the space with a normalizer
        normalizers = tokenizers.normalizers
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    decoders = tokenizers.decoders
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.add_special_tokens(["</s>"])
    return Tokenizer(backend.to_str(), {"eos_token": "</s>"})


@pytest.mark.parametrize("scheme", [None, "first", "always", "never"])
def test_sentencepiece_text_is_whole_across_cuts_and_when_streamed(scheme):
    tokenizer = sentencepiece_tokenizer(scheme)
    assert tokenizer.adds_space == (scheme != "never")
    pieces = ["a a", " a\n", "a漢", "字  a"]
    first = tokenizer.encode(pieces[0])
    rest = [token for ids in tokenizer.encode_continuations(pieces[1:]) for token in ids]
    assert first + rest == tokenizer.encode("".join(pieces))
    assert "".join(stream_text(tokenizer, rest, prompt=first)) == "".join(pieces[1:])


def test_streaming_never_shows_half_a_character():
    tokenizer = byte_tokenizer()
    pieces = stream_text(tokenizer, tokenizer.encode("é🧶 a"), prompt=tokenizer.encode("漢字"))
    assert list(pieces) == ["é", "🧶", " ", "a"]


@pytest.mark.parametrize("make_tokenizer", [byte_tokenizer, sentencepiece_tokenizer])
def test_streamed_text_is_what_the_tokens_add_to_the_prompt(make_tokenizer):
    tokenizer = make_tokenizer()
    rng = random.Random(0)
    for _ in range(200):
        prompt_text = "".join(rng.choices("a é🧶\ufffd", k=rng.randint(0, 5)))
        prompt = tokenizer.encode(prompt_text)
        tokens = tokenizer.encode("".join(rng.choices("a é🧶漢", k=rng.randint(1, 8))))
        tokens.insert(rng.randint(0, len(tokens)), tokenizer.eos_id)
        pieces = list(stream_text(tokenizer, tokens, prompt))
        assert tokenizer.decode(prompt) + "".join(pieces) == tokenizer.decode(prompt + tokens)
        assert all(piece and "\ufffd" not in piece for piece in pieces)


@pytest.mark.parametrize("make_tokenizer", [byte_tokenizer, sentencepiece_tokenizer])
def test_streaming_shows_invalid_bytes_and_goes_on(make_tokenizer):
    tokenizer = make_tokenizer()
    whole = tokenizer.encode("aé")
    half = whole[-2:-1]  # the first of the two bytes of é
    letter = tokenizer.encode("éa")[-1:]
    assert "".join(stream_text(tokenizer, whole + half)) == "aé\ufffd"
    assert "".join(stream_text(tokenizer, whole + half + letter + whole[-2:])) == "aé\ufffdaé"


@pytest.mark.parametrize("device", DEVICES)
def test_eval_equals_validation_and_counts_real_bytes(device, trained_run):
    scores = homespun.eval("run", "val.jsonl", device=device, precision="float32")
    lines = Path("val.jsonl").read_text().splitlines()
    text_bytes = sum(len(json.loads(line)["text"].encode()) for line in lines)
    assert scores.loss == pytest.approx(column(key="val_loss")[-1], abs=1e-5)
    assert scores.perplexity == pytest.approx(math.exp(scores.loss))
    assert scores.bits_per_byte == pytest.approx(scores.loss * scores.tokens / text_bytes / math.log(2))


def test_choosing_a_checkpoint(cli):
    train(steps=3, save_every=2, eval_every=0)
    write_corpus("val.jsonl", documents=3)
    losses = {}
    for which, step in (("last", 3), ("best", 3), ("2", 2)):
        _, out, err = cli("eval", "--run", "run", "--data", "val.jsonl", "--checkpoint", which, "--json")
        losses[which] = json.loads(out)["loss"]
        assert f"step {step}" in err
    assert losses["last"] == losses["best"] != losses["2"]
    status, _, _ = cli("generate", "--run", "run", "--checkpoint", 1)
    assert status == 2


def test_plots_names_as_text():
    """matplotlib reads $...$ as maths, and leaves a label that begins with _ out of the legend."""
    train("Llama (2M) [a]", steps=2)
    train("_cost $^^$", steps=2)
    path = homespun.plot("Llama (2M) [a]", "runs/_cost $^^$", out_path="both.svg")
    assert "_cost $^^$" in path.read_text()
    assert homespun.plot("Llama (2M) [a]").read_bytes().startswith(b"\x89PNG")


def test_export_never_writes_over_anything(trained_run):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    for out_path in ("mine", "runs/run", "runs/run/checkpoints/new", "corpus.jsonl"):
        with pytest.raises(homespun.InputError):
            homespun.export("run", out_path)
    assert [path.name for path in Path("mine").iterdir()] == ["notes.txt"]
