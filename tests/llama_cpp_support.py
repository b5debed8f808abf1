"""Tiny models that llama.cpp can compute, and running their GGUF files in llama.cpp's own programs."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from chat_support import write_model
from family_support import randomize, tiny_config

from homespun.data.chat_template import ChatTemplate
from homespun.data.formats import Chat
from homespun.loading.sources import open_model

EXACT = ["-t", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup", "--fit", "off"]
# What sets the tiny models apart from the published ones, where llama.cpp has only the published kind.
AS_PUBLISHED = {
    "qwen3-moe": {"mlp_only_layers": []},
    "lfm2": {"conv_bias": False},
    "phi3": {"sliding_window": None},
    "smollm3": {"no_rope_layer_interval": 4, "num_hidden_layers": 5},
}


def save_as_base(model, template=None):
    write_model(template=template)  # for its tokenizer
    for path in Path("base").glob("model*"):
        path.unlink()
    model.save_pretrained("base")
    return model.eval()


def write_family(name, template=None, **changes):
    torch.manual_seed(0)
    config = tiny_config(name, **AS_PUBLISHED.get(name, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    randomize(model)
    return save_as_base(model, template)


def find_program(program):
    path = shutil.which(f"llama-{program}", path=os.environ.get("LLAMA_CPP_BIN"))
    if not path:
        pytest.skip("llama.cpp is not installed")
    return path


def llama_cpp_knows(architecture):
    """Its library is searched for the name. Its error would not do, since it may exit before that is printed."""
    program = Path(find_program("completion")).resolve()
    binaries = [program, *program.parents[1].glob("*/*llama.*")]
    return any(architecture.encode() + b"\0" in path.read_bytes() for path in binaries if path.is_file())


def run_llama_cpp(program, folder, *arguments):
    model = folder / "model.gguf"
    if b"lfm3.block_count" in model.read_bytes() and not llama_cpp_knows("lfm3"):
        pytest.skip("this llama.cpp is older than LFM3")
    command = [find_program(program), "-m", model, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
    assert not result.returncode, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout.decode(errors="replace")


def ids_in_llama_cpp(folder, text):
    Path("text.txt").write_text(text, encoding="utf-8")
    return json.loads(run_llama_cpp("tokenize", folder, "-f", "text.txt", "--ids", "--no-escape"))


def answer_in_llama_cpp(folder, question, count):
    """The greedy answer, which must stop by itself within `count` tokens."""
    options = [*EXACT, "--temp", 0, "-c", 256, "--no-display-prompt", "--jinja", "-cnv", "-st"]
    for _ in range(10):  # on a busy machine, llama.cpp may exit before its logging thread has printed everything
        text = run_llama_cpp("completion", folder, "-p", question, "-n", count, *options)
        if "[end of text]" in text:
            return text.partition("[end of text]")[0].strip()
    raise AssertionError(f"The answer did not stop: {text!r}")


def greedy_ids_in_llama_cpp(folder, prompt, count):
    """The prompt's ids and at least `count` more, none a stop. They are read from llama.cpp's saved session."""
    session = folder / "session.bin"
    options = [
        *EXACT,
        "--temp",
        0,
        "-c",
        256,
        "-no-cnv",
        "--ignore-eos",
        "--prompt-cache",
        session,
        "--prompt-cache-all",
    ]
    run_llama_cpp("completion", folder, "-p", prompt, "-n", count + 1, *options)
    _magic, _version, length = np.fromfile(session, np.int32, 3)
    return np.fromfile(session, np.int32, length, offset=12).tolist()


def logits_in_llama_cpp(folder, prompt, context=256, adapter=None):
    """The logits that follow the prompt. `adapter` is the folder of one."""
    with tempfile.TemporaryDirectory() as logits_folder:
        options = [*EXACT, "-c", context, "--save-logits", "--logits-output-dir", logits_folder]
        if adapter:
            options += ["--lora", adapter / "adapter.gguf"]
        run_llama_cpp("debug", folder, "-p", prompt, *options)
        return np.fromfile(Path(logits_folder, "llamacpp-model.bin"), np.float32)


def prompt_from_modelfile(folder, messages):
    """The chat's prompt, put together from the texts in the Modelfile's template. Its first may leave out the BOS."""
    go_template = (folder / "template").read_text()
    texts = [json.loads(text) for text in re.findall(r'{{- (".*") }}$', go_template, re.MULTILINE)]
    prompt = ChatTemplate(open_model("base").tokenizer).render_prompt(Chat(messages))
    opening, *others = re.split("|".join(re.escape(message["content"].strip()) for message in messages), prompt)
    assert {text.strip() for text in others} <= {text.strip() for text in texts}
    return max((text for text in texts if opening.endswith(text)), key=len) + prompt.removeprefix(opening)
