"""The entry point: it finds the command, and turns any error into one message and an exit status."""

import difflib
import gc
import signal
import sys
from collections.abc import Sequence
from typing import Literal, NamedTuple, NoReturn

from cyclopts import App, CycloptsError, UnknownCommandError, UnknownOptionError

import homespun
from homespun.cli.long_lists import join_file_lists
from homespun.display import terminal
from homespun.errors import HomespunError, InputError, Stopped, did_you_mean
from homespun.hardware.metal_faults import metal_fault

CLOSE_FLAG_RATIO = 0.75  # two letters swapped among five give 0.8, and unrelated words often 0.6
COLLECTIONS_BEFORE_A_FULL_ONE = 1000  # Python's default is 10


class CommandHelp(NamedTuple):
    summary: str  # this alone is shown in the list of commands
    examples: list[str]

    def text(self) -> str:
        return f"{self.summary}\n\nFor example:\n" + "\n".join(f"  {example}" for example in self.examples)


# Each command is the function of that name in the module of that name, such as `find_lr` in cli/find_lr.py.
# The module is imported only when its command is used, so that `homespun --help` answers at once.
COMMANDS = {
    "train": CommandHelp(
        "Pretrain or fine-tune a model, or resume a run. With no flags, run a two-minute demo.",
        examples=[
            "homespun train --model 30m --data corpus.jsonl --minutes 60",
            "homespun train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl",
            "homespun train --continue-from my-run --data more.jsonl",
            "homespun train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --machines 2",
        ],
    ),
    "join": CommandHelp(
        "Add this machine to a run that another has started with --machines.",
        examples=[
            "homespun join 192.168.1.5:29500 CODE",
            "homespun join 192.168.1.5:29500 CODE --device cuda:0,cuda:1",
        ],
    ),
    "plan": CommandHelp(
        "Estimate whether a run fits in memory, and how long it will take.",
        examples=["homespun plan --model 30m --data corpus.jsonl", "homespun plan --model 1b --hardware m1-16gb"],
    ),
    "preview": CommandHelp(
        "Show exactly which tokens would be trained on, and which rows are dropped.",
        examples=[
            "homespun preview --data corpus.jsonl",
            "homespun preview --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl",
        ],
    ),
    "find-lr": CommandHelp(
        "Sweep the learning rate, and suggest one.",
        examples=["homespun find-lr --model 2m --data corpus.jsonl"],
    ),
    "doctor": CommandHelp(
        "Explain why a run is slow or not learning, or check this machine or a cluster.",
        examples=["homespun doctor my-run", "homespun doctor fast-run slow-run"],
    ),
    "generate": CommandHelp(
        "Continue a prompt, or chat with a model.",
        examples=['homespun generate --run my-run --prompt "Once upon a time"', "homespun generate --run my-chat-run"],
    ),
    "serve": CommandHelp(
        "Serve a live page for the runs, and their models through the OpenAI API.",
        examples=["homespun serve", "homespun serve --run my-run --port 8080"],
    ),
    "compare": CommandHelp(
        "Score a run's answers beside its base's, to see whether training helped.",
        examples=["homespun compare my-run", "homespun compare first-run second-run --data test.csv --metric json"],
    ),
    "eval": CommandHelp(
        "Measure a model's loss, perplexity or benchmark accuracy.",
        examples=[
            "homespun eval --run my-run --data heldout.jsonl",
            "homespun eval --run my-run --tasks arc_easy hellaswag",
        ],
    ),
    "plot": CommandHelp(
        "Plot the loss of one or more runs.",
        examples=["homespun plot first-run second-run --out-path both.png"],
    ),
    "export": CommandHelp(
        "Export a model for transformers, peft, mlx-lm, llama.cpp or Ollama.",
        examples=[
            "homespun export --run my-run --out-path my-model",
            "homespun export --run my-run --out-path my-model --format gguf --dtype q8_0",
        ],
    ),
    "list": CommandHelp(
        "List the runs, with their state, base, best loss and size.",
        examples=["homespun list"],
    ),
    "clean": CommandHelp(
        "Free the disk of moved-aside runs, spare checkpoints and unused caches.",
        examples=["homespun clean", "homespun clean --yes", "homespun clean my-run --yes"],
    ),
    "tokenizer": CommandHelp(
        "Train a byte-level BPE tokenizer.",
        examples=["homespun tokenizer --data corpus.jsonl --vocab-size 8192 --out-path tokenizer"],
    ),
}


def build() -> App:
    app = App(
        name="homespun",
        help=homespun.__doc__,
        help_format="plaintext",
        help_epilogue="Add --help to a command to see its flags, or --debug to see the traceback of an error.",
        version=homespun.__version__,
        result_action="return_none",
        suppress_keyboard_interrupt=False,
    )
    for position, (command, command_help) in enumerate(COMMANDS.items()):
        name = command.replace("-", "_")
        app.command(f"homespun.cli.{name}:{name}", name=command, help=command_help.text(), sort_key=position)

    @app.command(name="--completion")
    def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
        """Print the tab completion script for bash, zsh or fish."""
        terminal.print_result(app.generate_completion(shell=shell))

    return app


def execute(arguments: Sequence[str]) -> int:
    """Run one command in this process, and return its exit status."""
    terminal.set_up()
    debug = "--debug" in arguments
    arguments = [argument for argument in arguments if argument != "--debug"]
    try:
        app = build()
        app(join_file_lists(arguments), exit_on_error=False, print_error=False)
    except Stopped as stop:
        return stop.status
    except KeyboardInterrupt:
        return Stopped(signal.SIGINT).status
    except Exception as error:
        if debug:
            sys.excepthook(type(error), error, error.__traceback__)
        terminal.print_notice(f"error: {_message(error)}")
        return _exit_status(error)
    return 0


def _message(error: Exception) -> str:
    if isinstance(error, UnknownCommandError) and error.unused_tokens:  # Cyclopts would list only eight commands
        word = error.unused_tokens[0]
        return f'Unknown command "{word}".{did_you_mean(word, COMMANDS)} Available commands: {", ".join(COMMANDS)}.'
    if isinstance(error, UnknownOptionError):
        return _unknown_option_message(error)
    if isinstance(error, HomespunError | CycloptsError | OSError):
        return str(error)
    if fault := metal_fault(error):
        return f"{fault.cause}. {fault.advice}, and run the command again."
    return f"{type(error).__name__}: {error}\nThis is unexpected. Add --debug to see where it happened."


def _unknown_option_message(error: UnknownOptionError) -> str:
    """Cyclopts counts the dashes that all flags share as likeness, and so suggests --shard for --reward."""
    option, _, _ = (error.token.keyword or error.token.value).partition("=")
    typed = option.lstrip("-").lower()
    names = [name for argument in error.argument_collection for name in argument.names]
    flags = [name.removeprefix("--") for name in names if name.startswith("--")]
    close = difflib.get_close_matches(typed, flags, n=1, cutoff=CLOSE_FLAG_RATIO)
    close += [flag for flag in flags if flag.startswith(f"{typed}-")]  # such as --batch for --batch-size
    advice = f"Did you mean --{close[0]}?" if close else "Add --help to see the flags."
    return f"Unknown option: {option}. {advice}"


def _exit_status(error: Exception) -> int:
    if isinstance(error, HomespunError):
        return error.status
    if isinstance(error, CycloptsError):  # an unknown flag or a missing value
        return InputError.status
    return HomespunError.status


def main() -> NoReturn:
    def stop(signal_number: int, frame: object) -> None:
        raise Stopped(signal_number)

    # Raising on SIGTERM lets half-written files be removed, as they are on Ctrl-C.
    signal.signal(signal.SIGTERM, stop)

    # Importing a framework makes a million objects that live to the end. Full garbage collections would search them
    # again and again. Young objects are collected as usual, and code that drops a model collects it itself.
    # The collection at the exit stays, since it closes the files that a user's reward function has left open.
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, COLLECTIONS_BEFORE_A_FULL_ONE)
    sys.exit(execute(sys.argv[1:]))
