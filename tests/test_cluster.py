"""Training on real processes, over loopback. `test_supervisor.py` tests the same decisions quickly, without them."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from chat_support import tune, write_chats, write_model
from support import TINY, checkpoint, column, flags, posix, start, tensors, train, wait_for_step, write_corpus

import homespun
from homespun.runs.metrics import read_metrics
from homespun.storage.files import cache_folder

slow = pytest.mark.slow
mlx = pytest.mark.mlx

RUN = {"steps": 10, "batch_size": 8, "optimizer": "adamw", "eval_every": 5}
LONG_RUN = RUN | {"steps": 70, "save_every": 20, "eval_every": 50}  # Long enough to be interrupted from outside.
STEP_TOKENS = RUN["batch_size"] * TINY["seq_len"]
TWO_MLX = "mlx:cpu,mlx:cpu"  # MLX's workers start much faster than PyTorch's.


@pytest.fixture(scope="module")
def one_device():
    """Gives the folder of a run on one CPU with these settings, which is trained only the first time."""
    folders = {}

    def reference(settings, trainer=train):
        key = json.dumps(settings, sort_keys=True)
        if key not in folders:
            trainer("alone", **settings)
            folders[key] = Path("runs/alone").resolve()
        return folders[key]

    return reference


@pytest.fixture
def launch():
    """Start `homespun train` in a folder of its own, as a machine with its own disk would."""
    processes = []

    def run(folder=".", base=TINY, **settings):
        Path(folder).mkdir(exist_ok=True)
        if not Path(folder, "corpus.jsonl").exists():
            write_corpus(Path(folder, "corpus.jsonl"))
        arguments = flags(**base | {"name": "run", "device": "mlx:cpu"} | settings)
        processes.append(start("train", *arguments, picture=False, cwd=folder))
        return processes[-1]

    yield run
    for process in processes:
        process.kill()


def assert_matches(reference):
    """The run called "run" has the reference's curves, up to rounding."""
    assert column("run", "step") == column(reference, "step")
    for key in ("loss", "val_loss"):
        np.testing.assert_allclose(column("run", key), column(reference, key), atol=1e-3, rtol=0)
    np.testing.assert_allclose(column("run", "grad_norm"), column(reference, "grad_norm"), atol=1e-3, rtol=1e-3)


def free_hosts(count):
    """A `hosts` list, with free ports above each address for its workers."""
    for base in range(21000 + os.getpid() % 400 * 20, 32000, 20):
        try:
            for port in range(base, base + 20):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return ",".join(f"127.0.0.1:{base + 5 * index}" for index in range(count))
    raise AssertionError("no free ports")


def finish(process, status=0):
    """Wait for the process to exit with `status`, and return its standard error."""
    _, stderr = process.communicate(timeout=180)
    assert process.returncode == status, stderr
    return stderr


def workers(process):
    return sorted(psutil.Process(process.pid).children(), key=lambda child: child.pid)


# The same maths as on one device.

# Python runs this in each worker as it starts. It makes rank 0 take a tenth of a second longer for each row.
SLOW_FIRST_RANK = """
import os, time
from homespun.hardware.devices import import_mlx
import_mlx()
from homespun.backends.mlx.engine import MlxEngine

build_passes = MlxEngine._build_passes

def slowed(engine, batch, *arguments):
    if os.environ["MLX_RANK"] == "0":
        time.sleep(0.1 * len(batch.inputs) / 32)
    return build_passes(engine, batch, *arguments)

MlxEngine._build_passes = slowed
"""


@mlx
def test_a_slower_device_gets_fewer_rows_and_the_result_is_the_same(one_device, monkeypatch, tmp_path):
    Path("sitecustomize.py").write_text(SLOW_FIRST_RANK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    train(**RUN, device=TWO_MLX)
    assert_matches(one_device(RUN))
    tokens = np.array(column(key="device_tokens"))
    assert (tokens.sum(axis=1) == STEP_TOKENS).all()
    assert tokens[0, 0] == tokens[0, 1]  # Nothing has been measured yet, and the rows divide evenly.
    assert 2 * tokens[-5:, 0].sum() < tokens[-5:, 1].sum()


@slow
@pytest.mark.parametrize(
    "cluster",
    [
        {"device": "cpu,cpu", "micro_batch": 2},
        {"device": "cpu,cpu", "shard": True, "micro_batch": 3},
        pytest.param({"device": "cuda:0,cpu", "precision": "float32"}, marks=pytest.mark.cuda),
        pytest.param({"device": "mlx,mlx:cpu", "precision": "float32"}, marks=pytest.mark.metal),
    ],
    ids=str,
)
def test_a_cluster_matches_one_device(cluster, one_device):
    train(**RUN | cluster)
    assert_matches(one_device(RUN))
    tokens = np.array(column(key="device_tokens"))
    assert tokens.shape == (RUN["steps"], len(cluster["device"].split(",")))
    assert (tokens.sum(axis=1) == STEP_TOKENS).all()


@pytest.mark.cuda
@pytest.mark.parametrize("shard", [False, True])
def test_two_gpus_on_nccl(shard, one_device):
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    train(**RUN, device="cuda:0,cuda:1", shard=shard, precision="float32")
    assert_matches(one_device(RUN))


@slow
@pytest.mark.parametrize(
    "cluster",
    [pytest.param({"device": "mlx:cpu,cpu"}, marks=mlx), {"device": "cpu,cpu"}, {"device": "cpu,cpu", "shard": True}],
    ids=str,
)
def test_fine_tuning(cluster, one_device):
    write_model()
    write_chats()
    # Every third step has a single chat, which leaves one process with nothing to do.
    settings = {"method": "qlora", "lora_dropout": 0.2, "steps": 7, "lr": 3e-3}
    tune(**settings | cluster)
    assert_matches(one_device(settings, tune))


@slow
@mlx
def test_local_steps_learn_and_keep_their_outer_state(one_device):
    settings = RUN | {"steps": 42, "sync_every": 5, "eval_every": 8}
    train(**settings, device=TWO_MLX)
    reference = one_device(settings)
    steps = column(key="step")
    validated = sorted({step for step in steps if steps.count(step) == 2})
    assert validated == [10, 20, 30, 40, 42]  # Each validation waits for the next sync.
    assert column() != column(reference)
    assert column(key="val_loss")[-1] < 1.03 * column(reference, "val_loss")[-1]
    assert all(array.any() for array in checkpoint().tensors("outer.safetensors").values())


# Sharding.

# The model is large enough that sharding saves more than its buffers cost. Gradient checkpointing and a smaller
# micro-batch can save no more, so only sharding is left.
LARGE = {"layers": 48, "width": 256, "mlp_width": 1536, "steps": 1, "batch_size": 2, "eval_every": 0}
LARGE |= {"optimizer": "adamw", "device": "cpu,cpu", "micro_batch": 1, "recompute": "on"}


def test_sharding_is_chosen_only_when_the_model_fits_no_device(monkeypatch):
    def stop_before_the_workers(supervisor, module, payload):
        raise homespun.HomespunError(f"shard is {payload['shard']}")

    monkeypatch.setattr("homespun.cluster.supervisor.Supervisor.results", stop_before_the_workers)
    unsharded_bytes = homespun.plan(**TINY | LARGE).peak_bytes
    with pytest.raises(homespun.HomespunError, match="shard is False"):
        train(**LARGE, memory_limit=unsharded_bytes)
    with pytest.raises(homespun.HomespunError, match="shard is True"):
        train(**LARGE, memory_limit=unsharded_bytes - 10**7)


@slow
def test_a_model_that_fits_no_device_is_trained_in_shards():
    # The weights, the gradients and AdamW's two moments take 16 bytes for each of 66 million parameters. Halving
    # them saves 530 MB, of which the buffers for gathering layers take some back. The gaps that those leave in the
    # heap vary from run to run, and are given back only near the limit, so the limit is what is tested.
    limit = homespun.plan(**TINY | LARGE).peak_bytes - 120 * 10**6
    train("whole", **LARGE)
    train(**LARGE, memory_limit=limit)
    assert next(iter(read_metrics(Path("runs/run/health.jsonl"))))["sharded"]
    assert column() == pytest.approx(column("whole"), abs=1e-3)
    # This reading comes after the update, before which the guard gives back the gaps that the passes left.
    assert column(key="memory_bytes")[0] < 1.02 * limit < column("whole", "memory_bytes")[0]


@slow
def test_sharded_muon_and_uneven_slices_save_the_one_format(one_device):
    settings = RUN | {"optimizer": "muon", "steps": 5, "batch_size": 7, "recompute": 1, "tie_embeddings": False}
    train(**settings, device="cpu,cpu,cpu", shard=True)
    reference = one_device(settings)
    assert_matches(reference)
    expected = tensors(reference)
    sharded = tensors()
    assert sharded.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(sharded[name], expected[name], atol=1e-4, err_msg=name)


def test_a_plan_says_whether_a_cluster_pays():
    pair = {"model": "124m", "hardware": "m3-max-64gb,rtx4090"}
    every_step = homespun.plan(**pair).cluster
    assert not every_step.beats_best_alone
    assert 0 < every_step.rows[0] < every_step.rows[1] / 4
    assert homespun.plan(**pair, sync_every=50).tokens_per_second > 3 * every_step.tokens_per_second
    assert homespun.plan(model="124m", hardware="2xrtx4090", link="1Gbit", sync_every=50).cluster.beats_best_alone

    assert not homespun.plan(model="1b", hardware="t4", optimizer="adamw", offload="off").fits
    four_gpus = homespun.plan(model="1b", hardware="4xt4", optimizer="adamw", link="100Gbit")
    assert four_gpus.fits and four_gpus.cluster.sharded


# Several machines. test_join.py has the runs in which nothing goes wrong, and those with `machines`.


@slow
@mlx
def test_a_mismatch_is_named_on_every_machine(launch):
    hosts = free_hosts(2)
    Path("b").mkdir()
    write_corpus("b/corpus.jsonl", seed=9)
    for process in (launch(hosts=hosts, host_index=0), launch("b", hosts=hosts, host_index=1, seed=4)):
        stderr = finish(process, 2)
        assert "seed is 0 on host 0 and 4 on host 1" in stderr
        assert "content of data" in stderr
    assert not Path("runs/run").exists()


@slow
@mlx
def test_machines_with_different_adapters_are_refused(launch):
    write_model()
    write_chats()
    hosts = free_hosts(2)
    base = {"model": Path("base").resolve(), "data": Path("chats.jsonl").resolve(), "steps": 2, "adapter": "adapter"}
    for folder, seed in (("a", 1), ("b", 2)):
        tune(f"seed-{seed}", steps=1, seed=seed)
        Path(folder).mkdir()
        homespun.export(f"seed-{seed}", f"{folder}/adapter", format="adapter")
    for process in (launch("a", base, hosts=hosts, host_index=0), launch("b", base, hosts=hosts, host_index=1)):
        stderr = finish(process, 2)
        assert "The machines differ" in stderr and "adapter" in stderr


@slow
@pytest.mark.parametrize(
    "launcher", ["torchrun", pytest.param("mlx.launch", marks=mlx), pytest.param("srun", marks=mlx)]
)
def test_launchers_on_a_shared_disk(launcher, one_device):
    device = "cpu" if launcher == "torchrun" else "mlx:cpu"
    homespun_train = ["-m", "homespun", "train", *flags(**TINY | RUN | {"device": device}, name="run")]
    port = free_hosts(1).partition(":")[2]

    def popen(command, **env):
        return subprocess.Popen(command, env=os.environ | env, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)

    if launcher == "torchrun":
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        processes = [popen([sys.executable, "-m", "torch.distributed.run", *options, *homespun_train])]
    elif launcher == "mlx.launch":
        program = Path(sys.executable).with_name("mlx.launch")
        processes = [popen([program, "-n", "2", "-p", port, "--", sys.executable, *homespun_train])]
    else:  # Only the variables that srun sets, and a code, so that one launcher goes through the tunnel.
        step = {"SLURM_STEP_NODELIST": "localhost", "SLURM_STEP_NUM_TASKS": "2", "MASTER_PORT": port}
        step["HOMESPUN_CODE"] = "0123456789" * 4
        command = [sys.executable, *homespun_train]
        processes = [popen(command, SLURM_PROCID=rank, SLURM_LOCALID=rank, **step) for rank in ("0", "1")]
    for process in processes:
        finish(process)
    assert_matches(one_device(RUN))
    assert len(column(key="device_tokens")[0]) == 2
    assert Path("runs/run/loss.png").exists()


@mlx
def test_the_doctor_tests_two_devices_without_training():
    report = homespun.doctor(device=TWO_MLX)
    assert report.findings == []
    assert report.cluster["sum_is_right"]
    assert report.cluster["engine"] == "ring"
    assert not Path("runs").exists()


@slow
@mlx
def test_the_doctor_tests_two_hosts_through_the_tunnel(monkeypatch):
    monkeypatch.setenv("HOMESPUN_CODE", "0123456789" * 4)
    options = ["--json", "--hosts", free_hosts(2), "--device", "mlx:cpu"]
    for process in [start("doctor", *options, "--host-index", index) for index in (0, 1)]:
        stdout, stderr = process.communicate(timeout=180)
        assert "neither authenticated nor encrypted" not in stderr
        link = json.loads(stdout)["cluster"]
        assert link["sum_is_right"]
        assert link["bytes_per_second"] > 1e6
        assert len(link["processes"]) == 2


@slow
@pytest.mark.parametrize("devices", [TWO_MLX, "cpu,cpu"])
def test_it_listens_on_loopback_alone(devices, launch):
    process = launch(**RUN | {"steps": 5000}, device=devices)
    wait_for_step(process, 2)
    members = [psutil.Process(process.pid), *workers(process)]
    local_ips = [connection.laddr.ip for member in members for connection in member.net_connections()]
    assert local_ips and all(ip.endswith("127.0.0.1") for ip in local_ips)


# Faults and signals.


@slow
@posix
@pytest.mark.parametrize(
    ("signal_name", "cause", "devices"), [("SIGKILL", "died", TWO_MLX), ("SIGSTOP", "is frozen", "cpu,cpu")]
)
def test_a_lost_process_is_named_and_the_run_ends_as_if_unbroken(signal_name, cause, devices, launch, one_device):
    process = launch(**LONG_RUN, device=devices, peer_timeout=6)
    wait_for_step(process, 25)
    first_workers = workers(process)
    first_workers[1].send_signal(getattr(signal, signal_name))
    stderr = finish(process)
    assert "process 1 (" in stderr and cause in stderr
    assert "Resuming from step" in stderr
    assert not any(worker.is_running() for worker in first_workers)
    assert_matches(one_device(LONG_RUN))


@slow
@mlx
def test_a_machine_that_comes_back_empty_gets_the_checkpoint(launch, one_device):
    settings = LONG_RUN | {"hosts": free_hosts(2), "peer_timeout": 5}
    first = launch(**settings, host_index=0)
    second = launch("b", **settings, host_index=1)
    wait_for_step(first, 25)
    orphans = workers(second)
    second.kill()
    _, still_there = psutil.wait_procs(orphans, timeout=3)
    assert all(orphan.status() == "zombie" for orphan in still_there)

    restart_line = next(line for line in first.stderr if "Restarting" in line)
    assert "host 1" in restart_line
    assert "Fetching the checkpoint" in finish(launch("c", **settings, host_index=1))
    finish(first)
    assert_matches(one_device(LONG_RUN))
    assert len(column(Path("c/runs/run").resolve())) == LONG_RUN["steps"]


@slow
@mlx
def test_a_frozen_machine_is_named_and_restarts_are_bounded(launch):
    settings = RUN | {"steps": 5000, "hosts": free_hosts(2), "peer_timeout": 4, "restarts": 0}
    first = launch(**settings, host_index=0)
    second = launch("b", **settings, host_index=1)
    wait_for_step(first, 5)
    frozen = [psutil.Process(first.pid), *workers(first)]
    for process in frozen:
        process.suspend()
    try:
        stderr = finish(second, 1)
    finally:
        for process in frozen:
            process.kill()
    assert "host 0" in stderr and "has not answered" in stderr
    assert "Giving up" in stderr


@slow
@mlx
@posix
def test_ctrl_c_saves_leaves_nothing_and_one_device_resumes(launch, one_device):
    settings = LONG_RUN | {"save_every": None}  # So that the signal is the only reason to save.
    process = launch(**settings, device=TWO_MLX)
    wait_for_step(process, 12)
    first_workers = workers(process)
    process.send_signal(signal.SIGINT)
    finish(process, 130)
    assert len(first_workers) == 2
    assert not any(worker.is_running() for worker in first_workers)
    assert 12 <= checkpoint().state.step == len(column()) < LONG_RUN["steps"]
    train(**settings)
    assert_matches(one_device(LONG_RUN))


@slow
@posix
@pytest.mark.parametrize("devices", [TWO_MLX, "cpu,cpu"])
def test_sigterm_to_the_command_and_its_workers_together_saves(devices, launch):
    process = launch(**RUN | {"steps": 5000, "eval_every": 0, "save_every": 5000}, device=devices)
    wait_for_step(process, 3)
    for member in [*workers(process), process]:  # As systemd stops a service.
        member.send_signal(signal.SIGTERM)
    assert "Restarting" not in finish(process, 143)
    assert 3 <= checkpoint().state.step == len(column()) < 5000


# Offloading.

STREAMED = {"model": "base", "data": "chats.jsonl", "method": "qlora", "steps": 4, "batch_size": 4, "eval_every": 2}

# Python runs this in each process as it starts. Packing then takes longer than a stuck process is waited for.
SLOW_PACKING = """
import time
from homespun.cluster import watchdog
from homespun.offload import base_files

row_blocks = base_files.row_blocks
base_files.row_blocks = lambda dims: time.sleep(0.7) or row_blocks(dims)
watchdog.SLOW_TIMEOUTS = 1
"""


@slow
@mlx
@pytest.mark.parametrize("devices", [("mlx:cpu", "cpu"), ("cpu", "cpu")], ids=["ring", "gloo"])
def test_one_machine_may_stream_while_the_other_does_not(devices, launch, one_device, monkeypatch, tmp_path):
    write_model(num_hidden_layers=5)  # No other test packs this one.
    write_chats()
    Path("sitecustomize.py").write_text(SLOW_PACKING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    settings = {"base": STREAMED, "hosts": free_hosts(2), "peer_timeout": 15, "restarts": 0}
    first = launch(**settings, host_index=0, device=devices[0], offload="on")
    second = launch(**settings, host_index=1, device=devices[1], offload="off")
    assert "streamed from disk" in finish(first)
    assert "streamed from disk" not in finish(second)
    assert all(min(tokens) > 0 for tokens in column(key="device_tokens")[:2])
    assert_matches(one_device(STREAMED, tune))


@slow
@mlx
def test_processes_with_local_steps_share_a_packed_base(launch, monkeypatch):
    write_model(num_hidden_layers=3)  # No other test packs this one.
    write_chats()
    packed = set(cache_folder().glob("packed/*"))
    settings = {"base": STREAMED, "device": TWO_MLX, "sync_every": 2, "steps": 2}  # No timing divides these.
    finish(launch(**settings, offload="on"))
    assert len(set(cache_folder().glob("packed/*")) - packed) == 3  # One for each layer.
    finish(launch(**settings, offload="off", name="resident"))
    for key in ("loss", "val_loss"):
        np.testing.assert_allclose(column("run", key), column("resident", key), atol=1e-3)
