"""The server's models: their answers, the weights that they share, and requests that go wrong."""

import asyncio
import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from chat_support import tune, write_chats
from library_support import write_architecture
from pool_support import (
    END,
    QUESTION,
    SAMPLING,
    ask,
    asked,
    endless,
    eventually,
    pieces,
    pool_on,
    sampler,
    served,
    slow_loading,
    text,
    together,
)
from serving_support import tiny_home, wait_until
from support import CPUS, GPUS, interrupt, train
from vision_support import write_vision_model

import homespun
from homespun.backends.torch.generation import TorchBatchGeneration
from homespun.data.formats import read_chat
from homespun.errors import HomespunError
from homespun.runs.folder import RunFolder
from homespun.serving.memory import weight_bytes
from homespun.serving.pool import UNTIL_CONTEXT_ENDS
from homespun.serving.refusals import BadPrompt, ModelUnavailable, PromptTooLong, QueueFull, UnknownModel
from homespun.storage.leases import is_leased

NAMES = ["tuned", "base", "narrow", "quantized"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    with tiny_home(tmp_path_factory) as home:
        tune("narrow", lr=0.05, steps=2, lora_rank=2, lora_targets="q_proj,down_proj", lora_dropout=0.1)
        tune("quantized", lr=0.02, steps=2, method="qlora")
    return home


@pytest.fixture
def home(built, workplace, monkeypatch):
    monkeypatch.chdir(built)


@pytest.fixture
def pool(home):
    with pool_on() as pool:
        yield pool


def generated(name, device="cpu", **options):
    return homespun.generate(name, QUESTION, device=device, max_tokens=12, **SAMPLING, **options)


def buffers(pool, name):
    """Where each of the base's tensors is."""
    engine = served(pool, name).engine
    if hasattr(engine, "frozen"):
        return {name: id(array) for name, array in engine._as_loaded().items() if "lora" not in name}
    return {name: engine.weights.tensors[name].data_ptr() for name in engine.model_spec.base_names}


def shared(pool, first, second):
    return {name for name, _ in buffers(pool, first).items() & buffers(pool, second).items()}


@pytest.mark.parametrize("device", [*CPUS, "unfused", *GPUS])
def test_adapters_share_their_base_and_answer_together_as_generate_does(home, device, monkeypatch):
    if device == "unfused":  # as on MPS
        monkeypatch.setattr("homespun.backends.torch.linear.FUSING_DEVICES", ())
        device = "cpu"
    expected = [generated(name, device, precision="float32") for name in NAMES]
    assert len(set(expected)) == len(NAMES)
    with pool_on(device, precision="float32") as pool:
        assert together([text(pool, name) for name in NAMES * 2]) == expected * 2
        base_names = served(pool, "base").model_spec.base_names
        assert shared(pool, "tuned", "base") == shared(pool, "narrow", "base") == base_names
        assert not shared(pool, "quantized", "base")
        counted = weight_bytes([served(pool, name) for name in NAMES[:3]])
        assert counted < 1.5 * weight_bytes([served(pool, "base")])


@pytest.mark.slow
@pytest.mark.parametrize("device", CPUS)
def test_adapters_share_the_base_of_a_library(device):
    write_architecture("mixtral", sliding_window=None)
    tune("tuned", lr=0.05, steps=2)
    expected = [generated(name, device) for name in ("tuned", "base")]
    with pool_on(device) as pool:
        assert [ask(pool, name) for name in ("tuned", "base")] == expected
        apart = served(pool, "base").model_spec.base_names - shared(pool, "tuned", "base")
    # mlx-lm stacks the experts in a copy of its own.
    assert not apart if device == "cpu" else all("experts" in name for name in apart)


@pytest.mark.slow
@pytest.mark.parametrize("device", CPUS)
def test_a_tower_is_loaded_for_the_first_image_beside_the_same_decoder(device):
    write_vision_model("gemma3").to(torch.bfloat16).save_pretrained("base")
    image = str(Path("data/a.png").absolute())
    chat = read_chat({"messages": [{"role": "user", "content": f"<image>{QUESTION}"}], "images": [image]})
    expected = [generated("base", device), generated("base", device, image=image)]
    with pool_on(device, ["base"]) as pool:
        assert pool.catalog.model("base").reads_images
        assert [ask(pool, "base"), ask(pool, "base", chat)] == expected
        for_text, for_images = pool._worker.loaded.by_id.values()
        assert weight_bytes([for_text, for_images]) == weight_bytes([for_images]) > weight_bytes([for_text])


def test_a_streamed_model_answers_as_a_whole_one(home):
    with pool_on(offload="on") as pool:
        assert together([text(pool, name) for name in NAMES[:2]]) == [generated(name) for name in NAMES[:2]]
        assert served(pool, "tuned").engine.stream


def test_a_short_answer_does_not_wait_for_the_long_ones_of_another_adapter(pool):
    async def main():
        with await pool.generate("tuned", asked(), [endless(seed=seed) for seed in range(4)]):
            await text(pool, "narrow")
            assert pool.requests == 4  # and nobody has read those

    asyncio.run(main())


def test_the_loaded_models_answer_while_another_loads(pool):
    async def main():
        expected = await text(pool, "tuned")
        with slow_loading() as loads:
            gone, patient = (asyncio.create_task(text(pool, "quantized")) for _ in range(2))
            await eventually(lambda: loads and len(pool._worker._line) == 2)
            assert await text(pool, "tuned") == expected
            gone.cancel()
            await eventually(lambda: pool.requests == 1)
        assert await patient == await text(pool, "quantized")

    asyncio.run(main())


def test_penalties_and_biases_are_those_of_the_api(pool):
    options = sampler(30, temperature=0, presence_penalty=0.4, frequency_penalty=0.3, logit_bias={7: 2.5, END: -100})
    ids = [5, 6, 7, 7]
    answer = asyncio.run(pieces(pool, "base", ids, options, top_logprobs=0))

    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    counts = Counter()
    for piece in answer:
        logits = model(torch.tensor([ids])).logits[0, -1].detach()
        assert piece.sampled.logprob == pytest.approx(logits.log_softmax(0)[piece.sampled.token].item(), abs=1e-4)
        for token, bias in options.logit_bias.items():
            logits[token] += bias
        for token, count in counts.items():
            logits[token] -= 0.4 + 0.3 * count
        ids.append(int(logits.argmax()))
        counts[ids[-1]] += 1
    assert [piece.sampled.token for piece in answer] == ids[4:]
    assert max(counts.values()) > 1


def test_an_answer_without_a_limit_ends_with_the_context(pool):
    answer = asyncio.run(pieces(pool, "base", [5] * 500, endless(UNTIL_CONTEXT_ENDS)))
    assert (len(answer), answer[-1].finish_reason) == (12, "length")


def test_a_pretrained_run_and_an_untaught_base_stop_by_themselves():
    train("small", steps=1)
    write_chats()
    tune("chatty", model="small", steps=1)
    with pool_on() as pool:
        unlimited = sampler(UNTIL_CONTEXT_ENDS, logit_bias={0: -100})
        assert len(asyncio.run(pieces(pool, "small", [5, 6], unlimited))) == 30  # its seq_len is 32
        beyond = asyncio.run(pieces(pool, "small", [5, 6], sampler(100, logit_bias={0: -100})))
        assert (len(beyond), beyond[-1].finish_reason) == (30, "length")
        with pytest.raises(PromptTooLong, match="context of 32 tokens"):
            ask(pool, "small", [5] * 32)
        assert pool._opened.get("small@1").chat_stops == ["\nUser:"]
        assert pool._opened.get("small@1").prompter.tokenizer.template == RunFolder.named("chatty").tokenizer().template
        ask(pool, "chatty")
        assert shared(pool, "chatty", "small")


def test_special_tokens_are_parsed_in_a_text_and_an_answers_start_but_not_in_a_message(pool):
    async def prompt_ids(prompt, **options):
        with await pool.generate("tuned", prompt, [sampler()], **options) as stream:
            return stream.prompt_ids

    in_text, in_message, plain, started = together(
        [
            prompt_ids("<|im_end|>"),
            prompt_ids(asked("<|im_end|>")),
            prompt_ids(asked()),
            prompt_ids(asked(), answer_start="<|im_end|>"),
        ]
    )
    assert (in_text, in_message.count(END), started) == ([END], 1, [*plain, END])


@pytest.mark.parametrize(
    ("name", "prompt", "options", "refusal", "message"),
    [
        ("tunde", "a", {}, UnknownModel, "Did you mean tuned"),
        ("tuned", [5] * 513, {}, PromptTooLong, "513 tokens"),
        ("tuned", asked("wool " * 2_000_000), {}, PromptTooLong, "more than the 512 tokens"),
        ("tuned", [], {}, BadPrompt, "no tokens"),
        ("tuned", [5, -1], {}, BadPrompt, "from 0 to 299, not -1"),
        ("tuned", "\ud800", {}, BadPrompt, "surrogates"),
        ("tuned", "a", {"own_sampler": sampler(logit_bias={300: 1})}, BadPrompt, "logit_bias"),
        ("tuned", asked(), {"thinking": True}, BadPrompt, "no switch for thinking"),
        ("tuned", asked()._replace(images=("a.png",)), {}, BadPrompt, "reads only text"),
    ],
    ids=range(9),
)
def test_a_bad_request_is_refused_before_a_weight_is_loaded(pool, name, prompt, options, refusal, message):
    with pytest.raises(refusal, match=message):
        ask(pool, name, prompt, **options)
    assert (pool.requests, pool.loaded) == (0, [])


@pytest.fixture
def gate(monkeypatch):
    """Each step on PyTorch takes one permit, until the gate is opened."""
    permits = threading.Semaphore(0)
    step = TorchBatchGeneration.step

    def gated(self, feeds):
        permits.batches.append(len(feeds))
        assert permits.acquire(timeout=20)
        return step(self, feeds)

    permits.batches = []
    permits.open = lambda: permits.release(10**6)
    monkeypatch.setattr(TorchBatchGeneration, "step", gated)
    return permits


def test_a_client_that_hangs_up_frees_its_place_at_the_next_step(home, gate):
    async def main(pool):
        first = await pool.generate("tuned", asked(), [endless()] * 2)
        await eventually(lambda: gate.batches)  # the worker is held in its first step
        waiting = asyncio.create_task(text(pool, "tuned"))
        await eventually(lambda: pool._worker._line)
        with pytest.raises(QueueFull):
            await text(pool, "tuned")

        waiting.cancel()
        await asyncio.wait([waiting])
        first.cancel(0)
        gate.release(2)
        await eventually(lambda: pool.requests == 1)
        assert (await anext(first)).index == 1
        first.close()
        assert [piece async for piece in first] == []
        gate.open()
        await eventually(lambda: pool.requests == 0)
        assert len(gate.batches) <= 3

    with pool_on(max_requests=3) as pool:
        asyncio.run(main(pool))


def test_closing_ends_what_is_under_way(home, gate):
    async def main(pool):
        stream = await pool.generate("tuned", asked(), [endless()])
        waiting = asyncio.create_task(text(pool, "tuned"))
        await eventually(lambda: pool.requests == 2)
        closed = asyncio.create_task(asyncio.to_thread(pool.close))
        for unfinished in (anext(stream), waiting, text(pool, "base")):
            with pytest.raises(ModelUnavailable, match="shutting down"):
                await unfinished
        gate.open()
        await closed

    with pool_on() as pool:
        asyncio.run(main(pool))
        assert not pool.loaded and not pool._worker._thread.is_alive()


@pytest.mark.parametrize("fault", ["nan", "error", "memory"])
def test_a_failure_ends_only_the_answer_that_caused_it(pool, fault, monkeypatch):
    prompts = [[5, 6], [7, 8, 9], [99, 99], [10]]
    expected = [ask(pool, "tuned", prompt, endless(30)) for prompt in prompts]
    step = TorchBatchGeneration.step
    failures = []

    def failing(self, feeds):
        results = step(self, feeds)
        culprits = [len(tokens := self.sequences.slots[feed.slot].tokens) > 20 and tokens[0] == 99 for feed in feeds]
        if len(feeds) > 2 if fault == "memory" else any(culprits):
            failures.append(len(feeds))
            if fault != "nan":
                raise RuntimeError("out of memory" if fault == "memory" else "it broke")
            results[culprits.index(True)] = [results[0][0]._replace(token=300)]
        return results

    monkeypatch.setattr(TorchBatchGeneration, "step", failing)
    answers = together([text(pool, "tuned", prompt, endless(30)) for prompt in prompts])
    assert failures
    if fault != "memory":
        assert isinstance(answers[2], HomespunError)
        assert ("not finite" if fault == "nan" else "it broke") in str(answers.pop(2))
        del expected[2]
    assert (answers, pool.requests) == (expected, 0)


def test_a_step_that_fails_as_a_client_leaves_costs_the_others_nothing(pool, monkeypatch):
    expected = ask(pool, "tuned", own_sampler=endless(30))
    step = TorchBatchGeneration.step

    def without_its_image(self, feeds):
        if len(feeds) == 2:
            next(iter(pool._worker.loaded.answers)).stream.cancel(1)
            raise FileNotFoundError
        return step(self, feeds)

    async def main():
        with await pool.generate("tuned", asked(), [endless(30)] * 2) as stream:
            return [piece async for piece in stream]

    monkeypatch.setattr(TorchBatchGeneration, "step", without_its_image)
    answer = asyncio.run(main())
    assert "".join(piece.text for piece in answer if piece.index == 0) == expected
    assert sum(piece.index == 1 for piece in answer) < 30


def test_a_damaged_or_deleted_run_leaves_the_others_alone(built):
    shutil.copytree(built / "runs", "runs")
    with pool_on() as pool:
        expected = ask(pool, "tuned")
        for weights in Path("runs/narrow").glob("checkpoints/*/model.safetensors"):
            weights.write_bytes(b"damaged")
        with pytest.raises(ModelUnavailable, match="damaged"):
            ask(pool, "narrow")
        ask(pool, "quantized")
        shutil.rmtree("runs/quantized")
        with pytest.raises(UnknownModel):
            ask(pool, "quantized")
        assert ask(pool, "tuned") == expected


def test_a_newer_checkpoint_is_picked_up_and_the_old_one_is_let_go(built, monkeypatch):
    monkeypatch.setattr("homespun.serving.memory.live_claims", list)  # or the run would have the model unloaded
    monkeypatch.setattr("homespun.planning.claims.SERVER_WAIT_SECONDS", 0)
    settings = {"model": str(built / "base"), "data": str(built / "chats.jsonl"), "lr": 0.03}
    interrupt(1, tune, **settings)
    [old] = RunFolder.named("run").checkpoints.paths().values()
    with pool_on() as pool:
        before = ask(pool, "run")
        base = buffers(pool, "run")
        tune(**settings)
        wait_until(lambda: not is_leased(old))
        assert before != ask(pool, "run") == generated("run")
        assert buffers(pool, "run") == base
        assert pool.loaded == ["run"]
