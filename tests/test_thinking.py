"""The switch for thinking, and the markers that an answer shows. A script stands in for the model's choices."""

import pytest
from chat_support import CHATML, write_model
from scripted_engine import scripted_engine
from support import QUICK, train
from tokenizers import Tokenizer as HfTokenizer

import homespun
from homespun.data.tokenizer import Tokenizer
from homespun.inference.generator import Generator
from homespun.inference.sampler import Sampler
from homespun.inference.scheduler import Scheduler

SWITCH = CHATML + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
OPENING = CHATML + "{% if add_generation_prompt %}<think>{{ '\\n' }}{% endif %}"
FRAMED = CHATML.replace("{{ m['content'] }}", "<|text|>{{ m['content'] }}")
CHANNELS = CHATML.replace("{{ m['content'] }}", "<|channel|>final<|text|>{{ m['content'] }}")
MARKERS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<call>", "<|text|>", "<|channel|>", "<pad>"]


def shown(written, template=CHATML, chat=True):
    """The text that comes out when the model writes `written`, with every marker as a special token."""
    backend = HfTokenizer.from_file(str(homespun.tokenizer(data="corpus.jsonl", vocab_size=260) / "tokenizer.json"))
    backend.add_special_tokens(MARKERS)
    tokenizer = Tokenizer(
        backend.to_str(), {"eos_token": "<|im_end|>", "pad_token": "<pad>", "chat_template": template}
    )
    engine = scripted_engine([*backend.encode(written, add_special_tokens=False).ids, tokenizer.eos_id])
    return "".join(Generator(engine, tokenizer, [tokenizer.eos_id], chat).stream("Who?", Sampler()))


@pytest.fixture
def prompts(monkeypatch):
    """Those that reach the scheduler, which answers none."""
    added = []
    monkeypatch.setattr(Scheduler, "add", lambda scheduler, request: added.append(request.prompt))
    return added


@pytest.mark.parametrize(
    ("template", "written", "expected"),
    [
        (CHATML, "<think>é</think>Wool<pad><call>f", "<think>é</think>Wool<call>f"),
        (OPENING, "Hm.</think>Wool", "<think>\nHm.</think>Wool"),
        (FRAMED, "<think>Hm.</think><|text|>Wool", "<think>Hm.</think>Wool"),
        (CHANNELS, "<|channel|>analysis<|text|>Hm.", "<|channel|>analysis<|text|>Hm."),
    ],
    ids=["special", "opened-by-the-prompt", "framed", "channels"],
)
def test_an_answer_shows_its_markers(template, written, expected):
    assert shown(written, template) == expected


def test_a_continuation_shows_reasoning_markers_alone():
    assert shown("<think>Hm.</think><|im_start|>Wool", chat=False) == "<think>Hm.</think>Wool"


def test_the_switch_reaches_the_prompt(cli, prompts):
    write_model(template=SWITCH)
    for switch in ([], ["--thinking"], ["--no-thinking"]):
        assert cli("generate", "--run", "base", "--prompt", "Who?", "--device", QUICK, *switch)[0] == 0
    homespun.generate("base", "Who?", thinking=False, device=QUICK)
    texts = [Tokenizer.open("base").decode(prompt) for prompt in prompts]
    assert [text.endswith("<think></think>") for text in texts] == [False, False, True, True]


def test_a_prompt_has_special_tokens_if_the_runs_text_had(prompts):
    run = train(parse_special_tokens=True, steps=1, device=QUICK)
    homespun.generate(run, "<|endoftext|>", device=QUICK)
    assert prompts == [[Tokenizer.open(run.path / "tokenizer").eos_id]]


def test_a_switch_that_would_do_nothing_is_refused():
    write_model()
    with pytest.raises(homespun.InputError, match="thinking"):
        homespun.load("base", thinking=True)
    with pytest.raises(homespun.InputError, match="--no-thinking is for chats"):
        homespun.load("base", thinking=False, chat=False)
