"""Ollama's Modelfile: the prompts of training, the parsing of calls and reasoning, and stops and sampling."""

import json
import logging
import re
from pathlib import Path
from typing import NamedTuple

from homespun.data.chat_renderer import CALL, QUESTION, TOOLS
from homespun.data.chat_template import ChatTemplate
from homespun.data.formats import Chat
from homespun.data.reasoning import THINK_TAGS
from homespun.data.unusable import UnusableRow
from homespun.exporters.gguf_architectures import find_architecture
from homespun.exporters.ollama_layout import Layout
from homespun.exporters.ollama_template import go_template
from homespun.loading.pretrained import Pretrained
from homespun.storage.files import write_text

log = logging.getLogger(__name__)

OLLAMA_CONTEXT = 4096  # its default below 24 GB of GPU memory; it cuts a longer chat without a word
# Ollama computes these with an engine of its own, which has no adapters.
OWN_ENGINE = ("gemma3", "gemma4", "lfm2", "mistral3", "qwen3", "qwen3moe", "qwen35", "qwen35moe")

# Ollama finds calls with JSON arguments by their opening tag. Other syntaxes need one of its built-in parsers.
# These match what a template writes for CALL.
JSON_CALL = re.compile(r'look_up.*\{\s*"key"\s*:', re.DOTALL)
XML_CALL = "<tool_call>\n<function=look_up>\n<parameter=key>"
PYTHON_CALL = "<|tool_call_start|>[look_up(key="


class ChatFormat(NamedTuple):
    """The Modelfile's instructions of these names. A renderer is built into Ollama, and replaces the template."""

    template: str = ""
    renderer: str = ""
    parser: str = ""
    hub_template: str = ""  # for a model that Ollama pulls from the hub, which can have no renderer or parser


def write_modelfile(
    model: Pretrained, folder: Path, gguf_name: str, added_bos: str, adapter: str | None = None
) -> None:
    """`added_bos` is what the GGUF file has Ollama put before every prompt. `adapter` names a GGUF file of adapters."""
    architecture = find_architecture(model).name
    if adapter and architecture in OWN_ENGINE:
        log.warning("Ollama 0.24 cannot apply an adapter to this family of models. For Ollama, use --format gguf.")
    if architecture == "gemma4" and not model.chat:
        log.warning('Ollama puts every prompt for Gemma 4 into a chat. To continue a text, send "raw": true.')
    if model.chat:
        chat_format = find_chat_format(ChatTemplate(model.tokenizer, model.stops), added_bos, architecture)
    else:
        chat_format = ChatFormat(template="{{ .Prompt }}", hub_template="{{ .Prompt }}")
    stops = _stops(model)
    options = _options(model)

    lines = [f"FROM ./{gguf_name}"]
    if adapter:
        lines.append(f"ADAPTER ./{adapter}")
    if chat_format.renderer:
        lines.append(f"RENDERER {chat_format.renderer}")
    if chat_format.parser:
        lines.append(f"PARSER {chat_format.parser}")
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    lines += [f"PARAMETER {name} {value}" for name, value in options.items()]
    if chat_format.template:
        lines.append(f'TEMPLATE """{chat_format.template}"""')
    write_text(folder / "Modelfile", "\n".join(lines) + "\n")

    # `ollama run hf.co/OWNER/NAME` reads these two files of a repository, and not its Modelfile.
    write_text(folder / "params", json.dumps({"stop": stops} | options, indent=2) + "\n")
    if chat_format.hub_template:
        write_text(folder / "template", chat_format.hub_template)


def find_chat_format(template: ChatTemplate, added_bos: str, architecture: str) -> ChatFormat:
    """It warns of every way in which Ollama's prompts or parsing will differ from training."""
    renderer = template.replies_for(Chat([])).renderer
    if renderer.thinks_only_if_asked and renderer.marks:
        log.warning(
            "Ollama turns thinking on by default, and this model's chat template turns it off. Unless it was trained "
            'to reason, use `ollama run --think=false`, or "think": false in a request.'
        )
    text_layout = Layout(template, added_bos, with_tools=False)
    text_template = go_template(text_layout, renderer.marks, call_tag="") if text_layout.has_prompts else ""
    if architecture == "gemma4":
        return ChatFormat(renderer=_gemma4_renderer(template), parser="gemma4", hub_template=text_template)
    if not text_template:
        log.warning(
            "The chat template cannot be converted for Ollama, so the Modelfile has no TEMPLATE. "
            "Check that Ollama takes the template from the GGUF file."
        )
        return ChatFormat()

    call = _trained_call(template)
    parser, parses_thinking = _built_in_parser(template, call)
    layout = Layout(template, added_bos, with_tools=True) if parser or JSON_CALL.search(call) else text_layout
    _warn_of_differences(layout, has_tools=bool(call) or _writes_tools(template))
    if not layout.tools:
        return ChatFormat(template=text_template, hub_template=text_template)
    if not parser:
        tool_template = go_template(layout, renderer.marks, _call_tag(call))
        return ChatFormat(template=tool_template, hub_template=tool_template)
    if renderer.marks and not parses_thinking:
        log.warning("Ollama's parser for this model's tool calls leaves any reasoning in the answer, with its tags.")
    tool_template = go_template(layout, renderer.marks if parses_thinking else None, call_tag="")
    return ChatFormat(template=tool_template, parser=parser, hub_template=text_template)


def _gemma4_renderer(template: ChatTemplate) -> str:
    """Ollama ignores a TEMPLATE here. Left alone, it would choose between its two renderers by the model's name."""
    prompt = template.replies_for(Chat([])).renderer.try_render(Chat([QUESTION]), add_generation_prompt=True)
    if "<|turn>user\n" in prompt:
        log.warning(
            "For Gemma 4, Ollama writes prompts with its own copy of Google's chat template. Unlike newer versions of "
            "that, it opens no thought after a tool's result, and it writes a null argument as <nil>."
        )
    else:
        log.warning(
            "For Gemma 4, Ollama always writes prompts with Google's chat template, and this model was trained with "
            'another. Run it in llama.cpp, or send Ollama finished prompts with "raw": true.'
        )
    closes_empty_thought = prompt.endswith("<channel|>")
    return "gemma4-large" if closes_empty_thought else "gemma4-small"


def _trained_call(template: ChatTemplate) -> str:
    """What the model is trained to write for a call, or nothing if the template has no calls."""
    chat = Chat([QUESTION, CALL], TOOLS)
    replies = template.replies_for(chat)
    try:
        return replies.marks.without_empty_thought(replies.exchange(chat).reply).strip()
    except UnusableRow:
        return ""


def _writes_tools(template: ChatTemplate) -> bool:
    chat = Chat([QUESTION], TOOLS)
    return "look_up" in template.replies_for(chat).renderer.try_render(chat, add_generation_prompt=True)


def _built_in_parser(template: ChatTemplate, call: str) -> tuple[str, bool]:
    """Its name, if the calls need one, and whether it parses reasoning too.

    Those that do take an answer to start inside a thought, so they suit only a template whose prompt opens one.
    """
    renderer = template.replies_for(Chat([])).renderer
    switch = renderer.thinking_switch
    chat = Chat([QUESTION], template_kwargs={switch.variable: switch.on} if switch else None)
    opens_thought = THINK_TAGS.is_open(renderer.try_render(chat, add_generation_prompt=True))
    if call.startswith(XML_CALL):
        return "qwen3.5" if opens_thought else "qwen3-coder", opens_thought
    if call.startswith(PYTHON_CALL):
        return "lfm2-thinking" if opens_thought else "lfm2", opens_thought
    return "", False


def _call_tag(call: str) -> str:
    """The text before a call's name or JSON. It stands outside Go's strings, so it ends before any quote or brace."""
    tag = re.split(r'look_up|[{"\n]', call)[0].strip()
    return tag if tag.isprintable() else ""


def _warn_of_differences(layout: Layout, has_tools: bool) -> None:
    differences = list(layout.differences)
    if layout.tools and not layout.tools.is_exact:
        differences.append("a tool or an earlier call with quotes, line breaks, accents or nested values")
    if differences:
        log.warning("Ollama's prompt will differ from training's for %s.", "; ".join(differences))
    if not layout.has_system:
        log.warning("The chat template has no place for a system prompt, so Ollama will leave one out.")
    if layout.tools:
        log.warning(
            "With tools, Ollama's prompt can differ from training's in their schemas: it drops keys such as `default`, "
            "and sorts the parameters that are not required."
        )
    elif has_tools:
        log.warning("Ollama cannot write or parse tool calls as this chat template does, so it will refuse tools.")


def _stops(model: Pretrained) -> list[str]:
    """A Modelfile has no escapes: a value runs from its first quote to the one that ends its line."""
    stops = []
    for stop_id in sorted(model.stops):
        stop = model.tokenizer.decode([stop_id], special=True)
        if stop and stop.isprintable() and not stop.startswith('"'):
            stops.append(stop)
        else:
            log.warning("A Modelfile cannot hold the stop token %r, so Ollama may not stop there.", stop)
    return stops


def _options(model: Pretrained) -> dict[str, int]:
    # Training has no penalty on repeated tokens, and one would bend a taught answer that repeats itself, as JSON does.
    options = {"repeat_penalty": 1}
    rope = model.model_spec.config.attentions[0].rope
    if rope and rope.scaling and rope.scaling.kind == "longrope" and model.seq_len <= rope.scaling.original_context:
        options["num_ctx"] = rope.scaling.original_context  # with more, Ollama would take the long factors
    elif model.seq_len > OLLAMA_CONTEXT:
        options["num_ctx"] = model.seq_len
    return options
