"""Run by test_distributed_updates.py in each of three processes: `python distributed_checks.py RANK PORT`."""

import json
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from family_support import MODELS, SIZES

from homespun.backends.engine import ExecutionConfig, open_engine, optimizer_state_names
from homespun.backends.torch import linear
from homespun.backends.torch.consensus import equal_in_all_processes
from homespun.cluster.addresses import Address
from homespun.cluster.collectives import LinkSpeed
from homespun.cluster.data_parallel import DataParallel
from homespun.cluster.transports import TorchGroup
from homespun.data.batching import IGNORE_INDEX, Batch, Example
from homespun.errors import InputError
from homespun.hardware.devices import find_device
from homespun.model.config import read_model_config
from homespun.model.lora import LoraConfig
from homespun.model.spec import ModelSpec
from homespun.offload.config import Offload
from homespun.optim import rules
from homespun.optim.rules import Optimizer, Rates

WORLD_SIZE = 3  # which divides neither the rows of these matrices nor their number
CONFIG = {"model_type": "qwen2", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 80, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
MODEL = ModelSpec(read_model_config(CONFIG))
MUON = Optimizer("muon", 0.1, 0.9, 0.95)
LEAN_MUON = Optimizer("muon", 0.1, 0.9, 0.95, compensated=True, eight_bit=True, average=0.9)
FAST_LINK = LinkSpeed(latency_seconds=0.0, bytes_per_second=1e12)
SLOW_LINK = LinkSpeed(latency_seconds=0.0, bytes_per_second=1e8)


def new_engine(optimizer, precision="float32", sharded=False, as_gpu=False, model=MODEL, offloaded=False):
    execution = ExecutionConfig(precision, offload=Offload(optimizer=offloaded))
    engine = open_engine(find_device("cpu"), model, execution, optimizer, sharded)
    engine.updater.on_gpu = as_gpu
    rng = np.random.default_rng(0)
    engine.load_tensors(
        (name, rng.normal(0, 0.2, spec.dims).astype(np.float32)) for name, spec in model.tensors.items()
    )
    return engine


def difference(engine, reference, names):
    """The largest relative one among these tensors."""
    pairs = [[np.asarray(each.get_tensor(name), np.float32) for each in (engine, reference)] for name in names]
    return max(float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) + 1e-30)) for ours, theirs in pairs)


def compare_updates(engine, optimizer, as_gpu):
    """Take two steps on random gradients, beside an engine that works alone."""
    alone = new_engine(optimizer, as_gpu=as_gpu)
    orthogonalized = []
    for each in (engine, alone):
        rng = np.random.default_rng(1)
        orthogonalized.append(0)

        def count_matrices(a, b, matmul=each.updater.ops.matmul):
            orthogonalized[-1] += len(a) if a.ndim == 3 else 1
            return matmul(a, b)

        each.updater.ops = each.updater.ops._replace(matmul=count_matrices)
        for count in (1, 2):
            grads = {f"{name}:grad": rng.normal(size=spec.dims) for name, spec in MODEL.trained.items()}
            each.load_tensors((name, grad.astype(np.float32)) for name, grad in grads.items())
            each.optimizer_step(Rates(lr=0.05, grad_scale=0.5, count=count))
    state = [name for name in optimizer_state_names(MODEL, optimizer) if not name.endswith("residue")]
    return {
        "difference": difference(engine, alone, [*MODEL.trained, *state]),
        "matrices": orthogonalized[0] / (2 * rules.NEWTON_SCHULZ_STEPS),
    }


def compare_gradients(rank, optimizer, precision):
    """Each shard takes one row, and an engine that works alone takes them all."""
    rows = np.random.default_rng(2).integers(0, 64, (WORLD_SIZE, 17), dtype=np.int32)
    batches = [Batch.of([Example(row[:-1], row[1:])]) for row in rows]
    engine = new_engine(optimizer, precision, sharded=True)
    alone = new_engine(optimizer, precision)
    gathered = set()

    def note_type(x, layer):
        gathered.add(f"{layer['up_proj']['weight'].dtype} {layer['mixer_norm']['weight'].dtype}")
        return x

    with torch.no_grad():
        engine.weights.run_layers(torch.zeros(1, 32), [note_type] * 2)
    engine.forward_backward(batches[rank], 1.0)
    engine.finish_all_reduce()
    for batch in batches:
        alone.forward_backward(batch, 1.0)
    grad_norms = [engine.loss_and_grad_norm()[1]]
    with mock.patch.object(torch.Tensor, "is_cpu", False):  # as on a GPU
        grad_norms.append(engine.loss_and_grad_norm()[1])
    return {
        "difference": difference(engine, alone, [f"{name}:grad" for name in MODEL.trained]),
        "norm_ratios": [norm / alone.loss_and_grad_norm()[1] for norm in grad_norms],
        "gathered": sorted(gathered),
    }


def compare_family(rank, name, sharded, lora):
    """With recomputation, and with sums that start while the backward pass is still running."""
    model_type, features = MODELS[name]
    model = ModelSpec(read_model_config({"model_type": model_type} | SIZES | features))
    if lora:
        model = ModelSpec(model.config, LoraConfig(rank=2, alpha=2, dropout=0.0, modules=tuple(model.linears)))
    rows = np.random.default_rng(3).integers(0, 64, (WORLD_SIZE, 65), dtype=np.int32)
    batches = [Batch.of([Example(row[:-1], np.where(np.arange(64) < 40, IGNORE_INDEX, row[1:]))]) for row in rows]
    engine = new_engine(MUON, sharded=sharded, model=model)
    engine.execution = replace(engine.execution, recompute=model.config.num_layers - 2)
    engine.forward_backward_and_all_reduce(batches[rank], 1.0)
    engine.finish_all_reduce()
    alone = new_engine(MUON, model=model)
    for batch in batches:
        alone.forward_backward(batch, 1.0)
    return difference(engine, alone, [f"{name}:grad" for name in model.trained])


def compare_offloaded(group):
    """Replicas that share Muon's work, of which the first offloads its optimizer, against the same with none."""
    row = np.random.default_rng(group.rank).integers(0, 64, 17, dtype=np.int32)
    engines = [new_engine(MUON, "bfloat16", offloaded=offloaded) for offloaded in (group.rank == 0, False)]
    for engine in engines:
        DataParallel(engine, group, None).divide_optimizer(FAST_LINK, flops=1e12)
        for count in (1, 2):
            engine.forward_backward_and_all_reduce(Batch.of([Example(row[:-1], row[1:])]), 1.0)
            engine.finish_all_reduce()
            engine.optimizer_step(Rates(lr=0.05, grad_scale=0.5, count=count))
            engine.zero_grad()
    return {
        "difference": difference(*engines, [*MODEL.trained, *optimizer_state_names(MODEL, MUON)]),
        "divided": bool(engines[0].updater.divided),
        "checksums agree": equal_in_all_processes(str(engines[0].checksum(list(MODEL.trained)))),
    }


def run_checks(group):
    results = {}
    for name, optimizer, as_gpu in (("cpu", MUON, False), ("gpu", MUON, True), ("lean", LEAN_MUON, True)):
        results[f"shards {name}"] = compare_updates(
            new_engine(optimizer, sharded=True, as_gpu=as_gpu), optimizer, as_gpu
        )
        engine = new_engine(optimizer, as_gpu=as_gpu)
        DataParallel(engine, group, None).divide_optimizer(FAST_LINK, flops=1e12)
        results[f"replicas {name}"] = compare_updates(engine, optimizer, as_gpu)

    own_precision = "bfloat16" if group.rank == 1 else "float32"
    for name, link, precision in (("slow link", SLOW_LINK, "float32"), ("unlike devices", FAST_LINK, own_precision)):
        parallel = DataParallel(new_engine(MUON, precision), group, None)
        parallel.divide_optimizer(link, flops=1e12)
        results[name] = parallel.update_is_collective

    # A CPU's fused products add to a whole float32 gradient without rounding to bfloat16, and a shard's are rounded.
    with mock.patch.object(linear, "fuses", lambda device: False):
        results["bfloat16 compute"] = compare_gradients(group.rank, MUON, "bfloat16")
        results["offloaded"] = compare_offloaded(group)
    with mock.patch.object(linear, "fuses", lambda device: True):  # as on a GPU
        results["bfloat16 storage"] = compare_gradients(group.rank, LEAN_MUON, "bfloat16")
    try:
        lora = ModelSpec(MODEL.config, LoraConfig(rank=2, alpha=2, dropout=0.0, modules=tuple(MODEL.linears)))
        new_engine(MUON, own_precision, sharded=True, model=lora)
    except InputError as error:
        results["unlike shards"] = str(error)

    results["families"] = {
        f"{name}, {sharded=}, {lora=}": compare_family(group.rank, name, sharded, lora)
        for name in ("gemma4-small", "qwen3.5")
        for sharded, lora in ((True, False), (True, True), (False, False))
    }

    # Two changes in the last bit, which would cancel in a plain sum.
    engine = new_engine(MUON)
    if group.rank == 2:
        bits = engine.weights.tensors["model.norm.weight"].detach().view(torch.int32)
        bits[:2] += torch.tensor([1, -1], dtype=torch.int32)
    results["replicas equal"] = [equal_in_all_processes(str(engine.get_tensor("model.norm.weight").tobytes()))]
    DataParallel(engine, group, None).sync_weights()
    results["replicas equal"].append(equal_in_all_processes(str(engine.get_tensor("model.norm.weight").tobytes())))
    return results


if __name__ == "__main__":
    addresses = [Address("127.0.0.1", int(sys.argv[2]))] * WORLD_SIZE
    # The store runs without libuv here, as it must on Windows.
    store = torch.distributed.TCPStore
    torch.distributed.TCPStore = lambda **options: store(**options | {"use_libuv": False})
    group = TorchGroup(int(sys.argv[1]), addresses, "gloo", "cpu")
    json.dump(run_checks(group), sys.stdout)
    group.barrier()
