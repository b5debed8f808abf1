"""The CUDA tests, and Homespun's speed beside transformers with peft, on random weights and synthetic tokens.

It needs no network and no installed Homespun. Each part ends within ten minutes, and writes PART.json and PART.log.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil
from wheels import ROOT, unpack

HERE = Path(__file__).resolve().parent
PART_SECONDS = 560
TUNING_SECONDS = 170  # the peer's best so far is used after this long
TESTS = {  # pytest's arguments. The attention patterns go with the slow tests, as each compiles flex_attention
    "tests": ["-m", "cuda and not slow", "-k", "not test_attention.py"],
    "tests-compiled": ["-m", "cuda", "-k", "slow or test_attention.py"],
}
WITHOUT_WHEELS = ["test_page.py", "test_rows_in_memory.py"]  # no CUDA tests, and they import playwright and polars
TINY_TESTS = ["tests/test_gpu_attention.py", "-k", "cudnn"]
TRAINING = {"pretrain": "124m", "lora": "llama-1b", "qlora": "llama-8b-4bit"}
GENERATION = {"generate": "llama-1b", "generate-4bit": "llama-8b-4bit"}
OFFLOADING = {"offload-qlora": "llama-8b-4bit", "offload-full": "llama-1b"}
PARTS = ["selftest", *TESTS, *TRAINING, *OFFLOADING, *GENERATION]
TARGET_MFU = 0.45  # on an H100
TARGET_RATIO = 2.0


class Part:
    """Runs one part's programs, each in a process of its own, and saves what is known after each."""

    def __init__(self, name, args, scratch):
        self.name = name
        self.args = args
        self.scratch = scratch
        self.deadline = time.monotonic() + PART_SECONDS
        self.log = args.out / f"{name}.log"
        self.log.write_text("")
        self.result = {"part": name, "ok": False, "tiny": args.tiny}

    def seconds_left(self):
        return self.deadline - time.monotonic()

    def save(self, **values):
        self.result |= values
        (self.args.out / f"{self.name}.json").write_text(json.dumps(self.result, indent=1))

    def python(self, *arguments, cwd=None, seconds=PART_SECONDS, stdout=None):
        paths = [ROOT / "src", self.scratch / "packages", os.environ.get("PYTHONPATH")]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
        }
        command = [sys.executable, *map(str, arguments)]
        with self.log.open("a") as log:
            print("$", *command, file=log, flush=True)
            child = psutil.Popen(command, cwd=cwd or self.scratch, env=environment, stdout=stdout or log, stderr=log)
            try:
                status = child.wait(max(min(seconds, self.seconds_left()), 0))
            except psutil.TimeoutExpired:
                for process in [*child.children(recursive=True), child]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                child.wait()
                raise TimeoutError(f"{Path(command[1]).name} {command[2]:.20} ran out of time") from None
        if status:
            raise RuntimeError(f"{Path(command[1]).name} {command[2]:.20} ended with status {int(status)}")

    def call(self, script, function, seconds=PART_SECONDS, **arguments):
        """A function of one of the scripts here. Each yields results, and the last one counts."""
        path = self.scratch / "result.json"
        path.unlink(missing_ok=True)
        arguments |= {"device": "cpu" if self.args.tiny else "cuda:0", "tiny": self.args.tiny}
        try:
            self.python(HERE / f"{script}.py", function, json.dumps(arguments), path, seconds=seconds)
        except (RuntimeError, TimeoutError) as error:
            if not path.exists():
                raise
            return json.loads(path.read_text()) | {"cut_short": str(error)}
        return json.loads(path.read_text())

    def interleave(self, ours, peer):
        """Rounds of one run each, as many as were asked for and as there is time for."""
        runs = {"homespun": [], "peer": []}
        for number in range(self.args.rounds):
            try:
                for name, run in (("homespun", ours), ("peer", peer)):
                    runs[name].append(run(number))
                    self.save(**runs)
                    print(f"  round {number + 1}, {name}: {describe(runs[name][-1])}", flush=True)
            except TimeoutError:
                if number == 0:
                    raise
                print(f"  The time ran out in round {number + 1}.")
                break
        ratios = [a["tokens_per_second"] / b["tokens_per_second"] for a, b in zip(*runs.values(), strict=False)]
        self.save(ratios=ratios, ratio=statistics.median(ratios))
        print(f"  The peer: {runs['peer'][0]['description']}.")
        print(f"  Speed against it: {self.result['ratio']:.2f}x ({min(ratios):.2f}-{max(ratios):.2f})")


def describe(run):
    text = f"{run['tokens_per_second']:,.0f} tokens/s, {run['peak_bytes'] / 1e9:.2f} GB"
    if "plan" in run:
        text += f" ({run['peak_bytes'] / run['plan']['peak_bytes']:.0%} of the plan)"
    if run.get("mfu"):
        text += f", MFU {run['mfu']:.1%}"
    return text + f", {run['process_seconds']:.0f} s in all"


def selftest(part):
    report = part.scratch / "selftest.json"
    device = "cpu" if part.args.tiny else "cuda:0"
    try:
        with report.open("w") as stdout:
            part.python("-m", "homespun", "doctor", "--selftest", "--json", "--device", device, stdout=stdout)
    finally:
        part.save(report=json.loads(report.read_text() or "null"))
    failed = [check["name"] for check in part.result["report"]["checks"] if not check["ok"]]
    if failed:
        raise RuntimeError(f"these checks failed: {', '.join(failed)}")


def tests(part):
    options = ["-v", "-rs", "--tb=short", "--continue-on-collection-errors"]
    options += [f"--ignore=tests/{name}" for name in WITHOUT_WHEELS]
    options.append(f"--junitxml={part.args.out / part.name}.xml")
    if importlib.util.find_spec("xdist") and not part.args.tiny:
        options += ["-n", part.args.test_processes]
    part.python("-m", "pytest", *options, *(TINY_TESTS if part.args.tiny else TESTS[part.name]), cwd=ROOT)
    print(" ", part.log.read_text(errors="replace").splitlines()[-1].strip("= "))


def training(part):
    folder = part.call("synthetic", "write", model=TRAINING[part.name])["folder"]

    def ours(number):
        return part.call("ours", "train", folder=folder, method=part.name, settings=part.args.settings)

    def peer(number):
        if number == 0:  # Homespun's run has written the batches by now
            part.save(tuning=part.call("peer", "tune", seconds=TUNING_SECONDS, folder=folder))
        return part.call("peer", "train", folder=folder, **part.result["tuning"]["best"])

    part.interleave(ours, peer)
    if part.name == "pretrain":
        part.save(mfu=statistics.median(run["mfu"] for run in part.result["homespun"]), target_mfu=TARGET_MFU)
    else:
        part.save(target_ratio=TARGET_RATIO)


def offloading(part):
    """The peer is the same run with everything on the card."""
    folder = part.call("synthetic", "write", model=OFFLOADING[part.name])["folder"]

    def ours(offload):
        settings = part.args.settings | {"offload": offload}
        return part.call("ours", "train", folder=folder, method=part.name.removeprefix("offload-"), settings=settings)

    part.interleave(lambda number: ours("on"), lambda number: ours("off") | {"description": "Homespun, not offloaded"})
    # The two runs may be stopped after different numbers of steps.
    losses = zip(*(part.result[name][0]["losses"] for name in ("homespun", "peer")), strict=False)
    part.save(loss_difference=max(abs(offloaded - resident) for offloaded, resident in losses))
    print(f"  The losses differ by up to {part.result['loss_difference']:.2g}.")


def generation(part):
    folder = part.call("synthetic", "write", model=GENERATION[part.name])["folder"]
    part.interleave(
        lambda number: part.call("ours", "generate", folder=folder, seed=number),
        lambda number: part.call("peer", "generate", folder=folder, seed=number),
    )


def run_part(part):
    """Whether it succeeded. A target that is missed is a result, and no failure."""
    print(f"== {part.name}", flush=True)
    functions = {"selftest": selftest} | dict.fromkeys(TESTS, tests)
    functions |= dict.fromkeys(TRAINING, training) | dict.fromkeys(GENERATION, generation)
    functions |= dict.fromkeys(OFFLOADING, offloading)
    try:
        part.save(machine=part.call("ours", "machine"))  # this fails without a card, where the tests would all skip
        functions[part.name](part)
        part.save(ok=True)
    except Exception as error:  # the other parts go on
        print(*part.log.read_text(errors="replace").splitlines()[-25:], sep="\n")
        print(f"  FAILED: {error}. See {part.log}.", flush=True)
        part.save(error=str(error), traceback=traceback.format_exc())
    part.save(seconds=PART_SECONDS - part.seconds_left())
    return part.result["ok"]


def main():
    parser = argparse.ArgumentParser(prog="python benchmarks/gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}. Default: all")
    parser.add_argument("--out", type=lambda path: Path(path).resolve(), default="gpu-results")
    parser.add_argument("--rounds", type=int, default=3, help="fewer are run if the time is short")
    parser.add_argument("--settings", type=json.loads, default={}, help='for training, such as {"batch_size": 32}')
    parser.add_argument("--test-processes", type=int, default=4, help="where pytest-xdist is installed")
    parser.add_argument("--tiny", action="store_true", help="tiny models on the CPU, to check this script")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}. The parts are {', '.join(PARTS)}")
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        unpack(Path(scratch) / "packages")
        failed = [name for name in args.parts or PARTS if not run_part(Part(name, args, Path(scratch)))]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
