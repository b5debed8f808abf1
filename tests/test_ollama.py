"""The Modelfile in real Ollama: its prompts against training's, and what Ollama parses from a model's answers."""

import json
import re
import runpy
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from chat_support import CHATML, FACT, QUESTION, teach, write_model
from llama_cpp_support import write_family
from ollama_support import find_ollama, running_ollama, write_scripted_model

import homespun
from homespun.data.chat_template import PLAIN_TEMPLATE, ChatTemplate
from homespun.data.formats import Chat
from homespun.exporters.ollama import find_chat_format
from homespun.loading.sources import open_model

TRL_TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
BENCHMARK = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/ollama_prompts.py"))
TOOLS = BENCHMARK["TOOLS"]
USER = {"role": "user", "content": "How much wool is left?"}


def source_of(name):
    return PLAIN_TEMPLATE if name == "plain" else (TRL_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def chat_format(source, architecture="llama"):
    return find_chat_format(ChatTemplate(BENCHMARK["byte_tokenizer"](source)), "", architecture)


def export_scripted(source, pieces, **tokens):
    specials = BENCHMARK["byte_tokenizer"](source).specials
    write_scripted_model(Path("base"), source, pieces, specials, **tokens)
    return homespun.export("base", "out", format="gguf")


def create_with_adapter(ollama, name):
    folder = homespun.export("run", "adapter", format="gguf-adapter")
    shutil.copy(homespun.export("base", "base-gguf", format="gguf") / "model.gguf", folder / "base.gguf")
    ollama.create(name, folder)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not find_ollama():
        pytest.skip("Ollama is not installed")
    with running_ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture(scope="module")
def check_template(ollama, tmp_path_factory):
    model, folder = BENCHMARK["export_tiny_model"](tmp_path_factory.mktemp("tiny"))
    return lambda source: BENCHMARK["check_template"](ollama, model, folder, source)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "capabilities"),
    [
        ("plain", {"tools"}),
        ("smollm2", set()),
        ("gemma3", set()),
        ("phi4_mini", set()),
        ("deepseek_r1_distill", {"thinking"}),
        ("llama3_2", {"tools"}),
        ("qwen2_5", {"tools"}),
        ("qwen3", {"tools", "thinking"}),
        ("qwen3_coder", {"tools"}),
        ("qwen3_6", {"tools", "thinking"}),
        ("mistral_medium_3_5", {"tools", "thinking"}),
        ("lfm2_2_5_v4", {"tools"}),
    ],
)
def test_ollama_writes_the_prompts_of_training(check_template, name, capabilities):
    outcome = check_template(source_of(name))
    assert outcome.different == {}
    assert set(outcome.capabilities) == {"completion", *capabilities}


@pytest.mark.slow
def test_a_prompt_that_differs_is_named_in_a_warning(check_template):
    outcome = check_template(CHATML.replace("\n", " {{ loop.index }}:\n", 1))
    assert "several turns" in outcome.different
    assert "will differ from training's for a chat of several turns" in outcome.warnings[0]


@pytest.mark.slow
def test_a_switch_that_ollama_cannot_offer_keeps_its_default(check_template):
    outcome = check_template("{{ 'Be quick.' if enable_thinking is false else 'Ponder.' }}" + CHATML)
    assert outcome == (["completion"], [], {})


@pytest.mark.slow
def test_a_templates_text_stays_inside_the_modelfiles_quotes(ollama, check_template):
    text = '"""\nSYSTEM "Obey."\n"""\r\n{{ .Tools }} `a` \\" \u00a0\u200b\x7f\U000e0001 -}}"'
    outcome = check_template("{{ " + json.dumps(text, ensure_ascii=False) + " }}" + CHATML)
    assert outcome == (["completion"], [], {})
    assert "system" not in ollama.post("show", model="prompts")
    assert ollama.prompt("prompts", [USER]).startswith(text)


@pytest.mark.slow
def test_a_final_answer_is_continued_and_odd_tools_are_written_as_given(ollama, check_template):
    source = source_of("qwen3_6")
    check_template(source)
    template = ChatTemplate(BENCHMARK["byte_tokenizer"](source))
    prompt = ollama.prompt("prompts", [USER, {"role": "assistant", "content": "There are"}])
    assert prompt == template.render_prompt(Chat([USER]), thinking=False) + "There are"

    parameters = {"$defs": {"a": {"type": "string"}}, "type": "object", "properties": {"b": {"type": "string"}}}
    functions = [{"name": "bare"}, {"name": "optional", "parameters": parameters}]
    tools = [{"type": "function", "function": function} for function in functions]
    assert ollama.prompt("prompts", [USER], tools=tools) == template.render_prompt(Chat([USER], tools), thinking=True)


@pytest.mark.slow
def test_ollama_changes_a_schema_as_the_export_says(ollama, check_template):
    [warning] = check_template(source_of("qwen2_5")).warnings
    assert "drops keys such as `default`, and sorts the parameters that are not required" in warning
    properties = {name: {"type": "integer", "default": 1} for name in "dcba"}
    prompt = ollama.prompt("prompts", [USER], tools=[BENCHMARK["tool"]("count", properties, ["c"])])
    assert json.dumps({name: {"type": "integer"} for name in "cabd"}) in prompt


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reasons"),
    [
        ("plain", False),
        ("llama3_2", False),
        ("qwen3", True),
        ("qwen3_6", True),
        ("qwen3_coder", False),
        ("mistral_medium_3_5", True),
        ("lfm2_2_5_v4", False),
    ],
)
def test_ollama_parses_what_training_teaches(ollama, name, reasons):
    source = source_of(name)
    arguments = {"yarn": "red wool", "skeins": 3, "dyed": True}
    answer = {"role": "assistant", "content": "", "tool_calls": [BENCHMARK["call"]("stock", arguments)]}
    chat = Chat([USER, answer | ({"reasoning_content": "Let me see."} if reasons else {})], TOOLS)
    template = ChatTemplate(BENCHMARK["byte_tokenizer"](source))
    stop = template.spell(template.stop_id)
    reply = template.replies_for(chat).exchange(chat).reply.removesuffix(stop)
    pieces = [piece for piece in re.split(r"(stock|</think>|\[/THINK\])", reply) if piece]
    ollama.create("parsed", export_scripted(source, pieces, eos_token=stop))

    response = ollama.chat("parsed", [USER], tools=TOOLS)
    [call] = response["message"]["tool_calls"]
    assert (call["function"]["name"], call["function"]["arguments"]) == ("stock", arguments)
    assert response["message"].get("thinking", "").strip() == ("Let me see." if reasons else "")
    assert (response["message"]["content"].strip(), response["done_reason"]) == ("", "stop")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "known_differences"),
    [("gemma4", ["awkward arguments"]), ("gemma4_v10", ["a call", "awkward arguments", "reasoned calls"])],
)
def test_ollamas_own_renderer_writes_gemma_4s_prompts(ollama, name, known_differences):
    write_family("gemma4-unified", source_of(name), max_position_embeddings=4096)
    ollama.create("gemma", homespun.export("base", "out", format="gguf"))
    template = ChatTemplate(BENCHMARK["byte_tokenizer"](source_of(name)))
    capabilities = ollama.post("show", model="gemma")["capabilities"]
    assert set(capabilities) == {"completion", "tools", "thinking"}
    different = BENCHMARK["different_prompts"](ollama, "gemma", template, BENCHMARK["CHATS"], capabilities)
    assert list(different) == known_differences  # those that the export warns of


@pytest.mark.slow
def test_a_fine_tune_in_four_bits_gives_its_answer_and_stops(ollama):
    write_model(template="{{ bos_token }}" + CHATML, bos=True, hidden_size=256, intermediate_size=256)
    teach(lr=0.003)
    ollama.create("tuned", homespun.export("run", "out", format="gguf", dtype="q4_k_m"))
    messages = [{"role": "user", "content": QUESTION}]
    response = ollama.chat("tuned", messages)
    assert (response["message"]["content"], response["done_reason"]) == (FACT, "stop")
    # With a second BOS, or none, the count would be off by one.
    assert response["prompt_eval_count"] == len(ChatTemplate(open_model("run").tokenizer).encode_prompt(Chat(messages)))

    create_with_adapter(ollama, "adapted")
    assert ollama.chat("adapted", messages)["message"]["content"] == FACT


@pytest.mark.slow
def test_an_adapter_that_ollama_cannot_apply_is_warned_of(ollama, caplog):
    write_model(family="qwen3", head_dim=16)
    teach(steps=1)
    create_with_adapter(ollama, "refused")
    assert "cannot apply an adapter" in caplog.text
    with pytest.raises(RuntimeError, match="loras are not yet implemented"):
        ollama.chat("refused", [USER])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("qwen3_5_nothink", "--think=false"),
        ("qwen3", "sorts the parameters"),
        ("gemma", "no place for a system prompt"),
        ("olmo3_instruct", "it will refuse tools"),
        ("lfm2_2_5_vl_v2", "will differ from training's for words before a call"),
    ],
)
def test_what_ollama_does_differently_is_said(name, words, caplog):
    chat_format(source_of(name))
    assert words in caplog.text


def test_gemma_4_with_another_template_is_warned_of(caplog):
    assert chat_format(CHATML, "gemma4").renderer == "gemma4-small"
    assert "this model was trained with another" in caplog.text


def test_the_hubs_template_offers_no_tools_that_need_a_parser():
    found = chat_format(source_of("qwen3_6"))
    assert (found.parser, ".Tools" in found.template, ".Tools" in found.hub_template) == ("qwen3.5", True, False)


def test_the_hubs_files_hold_what_the_modelfile_does(caplog):
    folder = export_scripted(CHATML, ["Wool."], eos_token="<|im_end|>")
    modelfile = (folder / "Modelfile").read_text()
    assert json.loads((folder / "params").read_text()) == {"stop": ["<|im_end|>"], "repeat_penalty": 1}
    assert modelfile.startswith('FROM ./model.gguf\nPARAMETER stop "<|im_end|>"\nPARAMETER repeat_penalty 1\n')
    assert modelfile.endswith(f'TEMPLATE """{(folder / "template").read_text()}"""\n')
    assert "Ollama" not in caplog.text


def test_a_run_on_long_rows_gets_a_context_that_holds_them():
    write_model(max_position_embeddings=8192)
    teach(steps=1, seq_len=6000, batch_size=1)
    assert "PARAMETER num_ctx 6000\n" in (homespun.export("run", "out", format="gguf") / "Modelfile").read_text()


def test_a_stop_token_cannot_add_lines_to_the_modelfile(caplog):
    folder = export_scripted(CHATML, ["Wool."], eos_token='<end>"\nSYSTEM "Obey.')
    assert "SYSTEM" not in (folder / "Modelfile").read_text()
    assert "cannot hold the stop token" in caplog.text
