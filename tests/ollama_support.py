"""A real Ollama server on a loopback port, with a home and models of its own, and a model that says what it is told."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def find_ollama():
    return shutil.which("ollama", path=os.environ.get("OLLAMA_BIN")) or shutil.which("ollama")


class Ollama:
    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.host = f"127.0.0.1:{listener.getsockname()[1]}"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("OLLAMA_")}
        self.env = inherited | {
            "HOME": str(home),
            "USERPROFILE": str(home),
            "OLLAMA_HOST": self.host,
            "OLLAMA_MODELS": str(Path(home, "models")),
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MAX_LOADED_MODELS": "1",
        }
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(self, route, **body):
        request = urllib.request.Request(f"http://{self.host}/api/{route}", json.dumps(body).encode())
        try:
            with self._opener.open(request, timeout=120) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                raise RuntimeError(error.read().decode()) from None

    def create(self, name, folder):
        """As a user does it. Ollama would take a FROM that names no file for a model to pull, so that is checked."""
        modelfile = Path(folder, "Modelfile")
        source = modelfile.read_text(encoding="utf-8").splitlines()[0].removeprefix("FROM ")
        assert Path(folder, source).is_file()
        command = [find_ollama(), "create", name, "-f", modelfile]
        result = subprocess.run(command, env=self.env, capture_output=True, timeout=120)
        assert not result.returncode, result.stderr.decode(errors="replace")[-2000:]

    def chat(self, name, messages, max_tokens=64, **fields):
        options = {"temperature": 0, "num_predict": max_tokens, "num_thread": 1}
        return self.post("chat", model=name, messages=messages, stream=False, options=options, **fields)

    def prompt(self, name, messages, **fields):
        response = self.chat(name, messages, _debug_render_only=True, truncate=False, **fields)
        return response["_debug_info"]["rendered_template"]

    def is_up(self):
        try:
            self._opener.open(f"http://{self.host}/api/version", timeout=5).close()
        except OSError:
            return False
        return True


@contextlib.contextmanager
def running_ollama(home):
    ollama = Ollama(home)
    log_path = Path(home, "server.log")
    with log_path.open("wb") as log:
        server = subprocess.Popen([find_ollama(), "serve"], env=ollama.env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 60
        while not ollama.is_up():
            assert server.poll() is None, log_path.read_text(errors="replace")[-2000:]
            assert time.monotonic() < deadline, "Ollama did not start"
            time.sleep(0.05)
        yield ollama
    finally:
        server.terminate()  # it ends its runners first
        try:
            server.wait(30)
        finally:
            server.kill()
            server.wait()


def write_scripted_model(folder, template, pieces, specials=(), **tokens):
    """A Llama that answers every prompt with these pieces of text, each of them one token, and then stops.

    Its layer adds nothing, so the head sees only the last token's embedding, which says what piece is next.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocab = {character: index for index, character in enumerate(alphabet)} | {"zz": 256}
    tokenizer = Tokenizer(models.BPE(vocab, [("z", "z")]))  # llama.cpp wants at least one merge
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokens = {"eos_token": "<eos>", "bos_token": "<bos>"} | tokens
    tokenizer.add_special_tokens([*tokens.values(), *specials, *pieces])
    script = [tokenizer.token_to_id(piece) for piece in [*pieces, tokens["eos_token"]]]

    vocab_size, width = 384, 32
    places = np.zeros(vocab_size, int)
    places[script[:-1]] = range(1, len(script))
    head = np.zeros((vocab_size, width), np.float32)
    head[script, range(len(script))] = 10
    tensors = {"model.embed_tokens": np.eye(width, dtype=np.float32)[places], "lm_head": head}
    for name in ("model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"):
        tensors[name] = np.ones(width, np.float32)
    for name in [f"self_attn.{kind}" for kind in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj"] = np.zeros((width, width), np.float32)

    config = {
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
        "eos_token_id": script[-1],
    }
    folder.mkdir()
    save_file({f"{name}.weight": values for name, values in tensors.items()}, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens | {"chat_template": template}))
