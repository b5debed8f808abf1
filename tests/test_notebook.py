"""Homespun as a notebook's user meets it: the bar, `help`, results, memory, threads and the example."""

import asyncio
import gc
import inspect
import logging
import os
import pydoc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from chat_support import write_model
from support import CPUS, DEVICES, TINY, interrupt, train

import homespun
from homespun.backends import engine as engines
from homespun.display import notebook
from homespun.settings.schema import Settings

EXAMPLE = Path(__file__).parents[1] / "examples" / "fine-tune.ipynb"


@pytest.fixture
def outputs(monkeypatch):
    """What a notebook would be sent: each output, and whether it replaces an earlier one."""
    import IPython.display

    sent = []

    def display(content, *, raw, display_id, update=False):
        sent.append((content, update))
        return IPython.display.DisplayHandle("bar")

    monkeypatch.setattr("homespun.display.progress.in_notebook", lambda: True)
    monkeypatch.setattr("IPython.display.display", display)
    monkeypatch.setattr("IPython.core.display_functions.display", display)
    return sent


def test_the_bar_is_one_output_that_is_seldom_updated(outputs, monkeypatch):
    monkeypatch.setattr(notebook, "SECONDS_BETWEEN_UPDATES", 1000)
    train(steps=8, eval_every=1, sample_prompts=["<script>\x1b"], progress=True)
    assert [update for _, update in outputs] == [False, True]
    page = outputs[-1][0]["text/html"]
    assert 'value="1.000"' in page and "step 8/8" in page
    assert "step 1  validation" in page and "step 8  validation" in page and "step 3  validation" not in page
    assert "&lt;script&gt;" in page and "<script>" not in page and "\x1b" not in page


@pytest.mark.parametrize("has_logging", [False, True])
def test_progress_shows_each_notice_once_and_leaves_logging_as_it_was(has_logging, capsys, monkeypatch):
    logger = logging.getLogger("homespun")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)] if has_logging else [])
    logger.setLevel(logging.NOTSET)
    train(steps=1, warmup=5, progress=True)
    notices = capsys.readouterr().err
    assert (notices.count("Starting runs"), notices.count("warmup is 5 steps")) == (1, 1)
    assert (logger.handlers, logger.level) == ([], logging.NOTSET)


@pytest.mark.parametrize("function", ["train", "plan", "preview", "find_lr"])
def test_help_and_the_signature_show_every_setting(function):
    function = getattr(homespun, function)
    parameters = inspect.signature(function).parameters
    text = " ".join(pydoc.render_doc(function, renderer=pydoc.plaintext).split())
    for name, field in Settings.model_fields.items():
        assert parameters[name].default == field.default
        assert f"{name} = {field.default!r} {field.description}" in text
    assert "config" in parameters and "Validator" not in text


def test_results_are_readable_and_a_run_stands_for_its_folder():
    run = train(steps=1)
    assert f"val_loss={run.val_loss:.4g}," in repr(run)
    assert Path(run) == run.path
    for result in (run, homespun.preview(**TINY), homespun.plan(model=run, data="corpus.jsonl", device="cpu")):
        lines = repr(result).splitlines()
        assert lines[0] == f"{type(result).__name__}(" and len(lines) < 100


@pytest.fixture
def models(monkeypatch):
    """Weak references to every engine and to its model. Only Homespun itself collects garbage meanwhile."""
    references = []
    release = engines.release_after_call

    def watch(engine, device):
        load_tensors = type(engine).load_tensors

        def load_and_watch(self, tensors):
            load_tensors(self, tensors)
            references.extend(map(weakref.ref, (self, self.model)))

        if not references:
            monkeypatch.setattr(type(engine), "load_tensors", load_and_watch)
        return release(engine, device)

    monkeypatch.setattr(engines, "release_after_call", watch)
    gc.disable()
    yield references
    gc.enable()


@pytest.mark.parametrize("device", DEVICES)
def test_no_model_outlives_a_call_even_if_its_error_is_kept(device, models, monkeypatch):
    def assert_freed():
        assert models and not any(reference() for reference in models)

    def fail(*arguments):
        raise ZeroDivisionError

    interrupt(1, device=device)
    assert_freed()
    with pytest.raises(ZeroDivisionError) as from_the_user:
        train(device=device, on_record=fail)
    assert_freed()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError) as from_within:
        patch.setattr("homespun.training.trainer.Trainer._update", fail)
        train(device=device)
    assert_freed()
    assert from_the_user.tb and from_within.tb

    run = train(device=device)
    assert_freed()
    homespun.eval(run, "corpus.jsonl", max_rows=2, device=device)
    assert_freed()
    homespun.generate(run, "The", max_tokens=2, device=device)
    assert_freed()


@pytest.mark.cuda
def test_a_cards_memory_and_limit_are_given_back():
    import torch

    train("first", device="cuda:0")  # the libraries' workspaces stay
    before = torch.cuda.memory_reserved(0)
    train(device="cuda:0", memory_limit="4GB", width=1024, mlp_width=4096)
    assert torch.cuda.memory_reserved(0) <= before + 2**26
    assert torch.cuda.get_per_process_memory_fraction(0) == pytest.approx(1.0)


@pytest.mark.metal
def test_mlxs_cache_and_limits_are_given_back():
    import mlx.core as mx

    limit = 3 * 2**30
    previous = mx.set_memory_limit(limit)
    train(device="mlx")
    assert mx.get_cache_memory() == 0
    assert mx.set_memory_limit(previous) == limit


@pytest.mark.parametrize("device", CPUS)
def test_a_running_event_loop_and_another_thread_change_nothing(device):
    async def in_loop():
        return train("loop", device=device, steps=2)

    first = asyncio.run(in_loop())
    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(train, "thread", device=device, steps=2, progress=True).result()
        model = thread.submit(homespun.load, second, device=device).result()
    assert second.val_loss == first.val_loss
    options = {"max_tokens": 3, "temperature": 0}
    assert model.generate("The", **options) == homespun.generate(first, "The", device=device, **options)


# The kernel is interrupted as Jupyter does it. Whether anything was imported is known only in a new process.
BEFORE_THE_EXAMPLE = """
import signal, sys
import homespun

def interrupt(row):
    if row["step"] == 2:
        signal.raise_signal(signal.SIGINT)

rows = [{"prompt": f"{number}?", "completion": "Yes."} for number in range(8)]
call = {"model": "base", "data": rows, "steps": 4, "device": "cpu", "name": "stopped"}
try:
    homespun.train(**call, on_record=interrupt, progress=True)
except KeyboardInterrupt:
    steps = []
    homespun.train(**call, on_record=lambda row: steps.append(row["step"]))
assert steps[0] == 3, steps
assert not {"pandas", "polars", "datasets"} & sys.modules.keys()
"""
TINY_PARAMETERS = 'MODEL = "base"; TRAIN_ROWS = 8; TEST_ROWS = 2; MAX_TOKENS = 2; SETTINGS = {"steps": 2}'


@pytest.mark.slow
def test_the_example_runs_in_a_kernel(monkeypatch):
    import nbclient
    import nbformat

    write_model()
    example = nbformat.read(EXAMPLE, as_version=4)
    assert not any(cell.get("outputs") for cell in example.cells)
    [parameters] = [cell for cell in example.cells if "parameters" in cell.metadata.get("tags", ())]
    parameters.source = BEFORE_THE_EXAMPLE + TINY_PARAMETERS
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    nbclient.NotebookClient(example, timeout=600).execute()

    assert "continues runs" in "".join(output.get("text", "") for output in parameters.outputs)
    [training] = [cell for cell in example.cells if cell.source.startswith("run = ")]
    [bar] = [output for output in training.outputs if output.output_type == "display_data"]
    assert "<progress" in bar.data["text/html"] and "step 2/2" in bar.data["text/plain"]
    assert "calendar-more" in str([cell.get("outputs") for cell in example.cells if "harder_rows" in cell.source])
