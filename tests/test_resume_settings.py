"""Each setting that may change at a resume takes effect there."""

import json
import shutil
from pathlib import Path

import pytest
from chat_support import tune, write_chats, write_model
from link_support import closed_port
from support import TINY, checkpoint, column, interrupt, metrics, train

import homespun
from homespun.backends.engine import open_engine
from homespun.cluster.supervisor import Supervisor
from homespun.hardware.devices import find_device
from homespun.offload.config import Offload
from homespun.runs.folder import RunFolder
from homespun.training import trackers
from homespun.training.resume import MAY_CHANGE

COVERED = set()


def covers(*settings):
    COVERED.update(settings)
    return lambda test: test


def test_every_setting_that_may_change_has_a_test_here():
    assert set(MAY_CHANGE) == COVERED


@covers("reward_timeout")
def test_a_slow_reward_can_be_given_more_time():
    write_model()
    Path("slow.py").write_text(
        "import time\ndef length(completions):\n    time.sleep(0.3)\n    return [len(str(c)) for c in completions]"
    )
    settings = {"data": write_chats(), "reward": "slow.py:length", "max_new_tokens": 4, "steps": 2, "eval_every": 0}
    interrupt(1, tune, **settings)
    with pytest.raises(homespun.HomespunError, match="did not return within the reward_timeout"):
        tune(**settings, reward_timeout=0.05)
    assert tune(**settings, reward_timeout=60).steps == 2


class Opened(Exception):
    """Carries the arguments of a call that a test only wants to see."""


def engine_at_resume(monkeypatch, **settings):
    """The device and the execution config with which the stopped run would go on."""

    def stop(device, model_spec, execution, *rest):
        raise Opened(device, execution)

    with monkeypatch.context() as patch, pytest.raises(Opened) as opened:
        patch.setattr("homespun.training.engine_loader.open_engine", stop)
        train(**settings)
    return opened.value.args


EXECUTION = {
    "micro_batch": (1, 1),
    "precision": ("bfloat16", "bfloat16"),
    "recompute": ("on", 2),
    "offload": ("on", Offload(activations="disk")),
    "compile": ("on", True),
    "attention_block": (16, 16),
}


@covers(*EXECUTION)
@pytest.mark.parametrize("setting", EXECUTION)
def test_the_execution_config_follows_its_settings(setting, monkeypatch):
    value, expected = EXECUTION[setting]
    interrupt(2)
    _, unchanged = engine_at_resume(monkeypatch)
    _, changed = engine_at_resume(monkeypatch, **{setting: value})
    assert getattr(unchanged, setting) != expected
    assert getattr(changed, setting) == expected


def test_a_changed_execution_config_is_used_stored_and_kept(monkeypatch):
    from homespun.backends.torch.engine import TorchEngine

    interrupt(2)
    sizes = []
    forward_backward = TorchEngine.forward_backward

    def counted(engine, batch, scale):
        sizes.append(len(batch.lengths))
        forward_backward(engine, batch, scale)

    monkeypatch.setattr(TorchEngine, "forward_backward", counted)
    interrupt(4, micro_batch=1)
    assert sizes == [1] * 8
    assert checkpoint().state.execution["micro_batch"] == 1
    assert engine_at_resume(monkeypatch)[1].micro_batch == 4  # without the flag, the planner chooses again


@covers("device")
@pytest.mark.mlx
def test_another_device_gets_choices_of_its_own(monkeypatch):
    interrupt(2)
    state_file = checkpoint().path / "state.json"
    assert json.loads(state_file.read_text())["progress"]["placement"]["asked"]["on"] == "cpu"
    device, _ = engine_at_resume(monkeypatch, device="mlx:cpu")
    assert device.name == "mlx:cpu"


def test_a_gpus_precision_does_not_carry_over_to_a_cpu(monkeypatch):
    from dataclasses import replace

    gpu_like = replace(find_device("cpu"), name="cpu:0", half="bfloat16")
    with monkeypatch.context() as patch:
        patch.setattr("homespun.planning.budget.find_device", lambda name: gpu_like)
        patch.setattr("homespun.planning.execution.choose_precision", lambda *arguments: "bfloat16")
        interrupt(1)
    assert checkpoint().state.execution["precision"] == "bfloat16"
    assert engine_at_resume(monkeypatch)[1].precision == "float32"


@covers("memory_limit", "force")
def test_the_memory_limit_and_force(monkeypatch):
    interrupt(2)
    with pytest.raises(homespun.InputError, match="does not fit"):
        train(memory_limit="50MB")
    device, _ = engine_at_resume(monkeypatch, memory_limit="50MB", force=True)
    assert device.budget == 50 * 10**6


@covers("eval_every", "save_every", "sample_prompts", "profile")
def test_validating_saving_sampling_and_profiling(monkeypatch):
    saved = []
    monkeypatch.setattr("homespun.runs.checkpoints.Checkpoints._prune", lambda self: saved.append(max(self.paths())))
    interrupt(2, steps=8, eval_every=0)
    train(steps=8, eval_every=4, save_every=3, sample_prompts="The", profile=True)
    assert [row["step"] for row in metrics(key="samples")] == [4, 8]
    assert saved == [2, 3, 4, 6, 8]
    assert Path("runs/run/profile/table.txt").exists()


@covers("track", "wandb_project")
def test_trackers(monkeypatch):
    received = []

    def tracker(points, folder, settings):
        received.extend((settings.wandb_project, step) for step, values in points if "loss" in values)

    monkeypatch.setitem(trackers.TRACKERS, "wandb", tracker)
    interrupt(4)
    train(track="wandb", wandb_project="later")
    assert received == [("later", 5), ("later", 6)]


@covers("name", "overwrite")
def test_a_renamed_run_goes_on_and_an_overwritten_one_starts_over():
    interrupt(3)
    shutil.copytree("runs/run", "runs/renamed")
    steps = []
    train("renamed", on_record=lambda record: steps.append(record["step"]))
    assert steps[0] == 4
    steps.clear()
    train(overwrite=True, on_record=lambda record: steps.append(record["step"]))
    assert steps[0] == 1


@covers("hosts", "host_index", "shard", "peer_timeout", "restarts")
def test_cluster_settings_reach_the_supervisor_and_its_workers(monkeypatch):
    def results(supervisor, module, payload):
        raise Opened(payload["shard"], supervisor.timeout, supervisor.restarts)

    def meet(topology, *rest):
        raise Opened([str(host) for host in topology.hosts], topology.index)

    interrupt(2)
    monkeypatch.setattr("homespun.planning.budget.find_device_in_subprocess", find_device)
    monkeypatch.setattr(Supervisor, "results", results)
    with pytest.raises(Opened) as opened:
        train(device="cpu,cpu", shard=True, peer_timeout=7, restarts=1)
    assert opened.value.args == (True, 7, 1)

    monkeypatch.setattr("homespun.training.cluster_launch.HostSupervisor", meet)
    with pytest.raises(Opened) as opened:
        train(hosts="127.0.0.1:5000,127.0.0.1:5010", host_index=1)
    assert opened.value.args == (["127.0.0.1:5000", "127.0.0.1:5010"], 1)


@covers("machines", "listen")
@pytest.mark.mlx
def test_a_run_of_one_machine_can_be_resumed_for_others_to_join(monkeypatch):
    def results(supervisor, module, payload):
        raise Opened(payload["settings"]["machines"], checkpoint().state.step)

    interrupt(2)
    monkeypatch.setattr("homespun.planning.budget.find_device_in_subprocess", find_device)
    monkeypatch.setattr(Supervisor, "results", results)
    address, lines = closed_port(), []
    with pytest.raises(Opened) as opened:
        train(machines=3, listen=str(address), on_join_line=lines.append)
    assert opened.value.args == (3, 2)
    assert lines[0].startswith(f"homespun join {address} ")


@covers("image_cache")
def test_the_image_cache(monkeypatch):
    from vision_support import write_vision_model

    executions = []

    def spy(device, model_spec, execution, *rest):
        executions.append(execution)
        return open_engine(device, model_spec, execution, *rest)

    write_vision_model()
    monkeypatch.setattr("homespun.training.engine_loader.open_engine", spy)
    interrupt(1, tune, data="data/chats.jsonl", steps=2)
    tune(data="data/chats.jsonl", steps=2, image_cache=0)
    assert [execution.image_cache for execution in executions] == [10**10, 0]


@covers("trust_remote_code")
def test_trust_reaches_the_base_model_of_a_resumed_run(monkeypatch):
    def open_base(manifest, trusted, folder):
        raise Opened(trusted)

    write_model()
    write_chats()
    interrupt(1, tune)
    monkeypatch.setattr("homespun.training.resume.open_base", open_base)
    for trusted in (False, True):
        with pytest.raises(Opened, match=str(trusted)):
            tune(trust_remote_code=trusted)


def test_a_run_begun_with_a_sweep_resumes_from_its_own_config():
    interrupt(2, lr_sweep="1e-4,1e-1,10")
    swept = RunFolder.named("run").manifest().settings["lr"]
    with pytest.raises(homespun.InputError, match="lr was"):
        homespun.train(config="runs/run/config.yaml", lr=2 * swept)
    assert homespun.train(config="runs/run/config.yaml").steps == TINY["steps"]
    assert max(column(key="lr")) == swept


def test_the_adapter_that_a_run_began_from_may_move_but_not_change():
    write_model()
    write_chats()
    for name, steps in (("first", 1), ("second", 2)):
        tune(name, steps=steps)
        homespun.export(name, f"{name}-adapter", format="adapter")
    interrupt(1, tune, adapter="first-adapter")
    shutil.copytree("first-adapter", "moved")
    shutil.copy("second-adapter/adapter_model.safetensors", "first-adapter")
    with pytest.raises(homespun.InputError, match="content of adapter"):
        tune(adapter="first-adapter")
    assert tune(adapter="moved").steps == 4
