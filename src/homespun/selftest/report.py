"""`homespun doctor --selftest`: trials that reach a device's fast paths and its offloading, run afresh and timed."""

import platform
from dataclasses import replace

from homespun.hardware.devices import Device
from homespun.model.quantization import QuantConfig
from homespun.offload.config import Offload
from homespun.selftest.miniatures import DELTA_LAYER, EXPERTS_LAYER, GELU_LAYER, GPU_DELTA_LAYER
from homespun.selftest.process import Check
from homespun.selftest.trial import GPU_VOCAB, ROUND_VOCAB, STREAMED_LAYERS, Trial
from homespun.selftest.verdicts import ASYNC_DEVICES, run_afresh, versions

QUANTIZED = (QuantConfig(bits=4, group=64),)  # as QLoRA has it by default
NEWER_LAYERS = (DELTA_LAYER, GELU_LAYER, EXPERTS_LAYER)
NEWER_GPU_LAYERS = (GPU_DELTA_LAYER, GELU_LAYER, EXPERTS_LAYER)


def typical_trials(device: Device) -> dict[str, Trial]:
    precision = device.half or "float32"
    if device.kind == "cpu":
        return {
            "pretraining": Trial("float32", "adamw", compile=True, vocab_size=ROUND_VOCAB),
            "QLoRA": Trial(precision, "adamw", lora=True, quantizations=QUANTIZED),
            "newer families": Trial(precision, "adamw", lora=True, caps_logits=True, layers=NEWER_LAYERS, cluster=True),
            "answers to one prompt": Trial(precision, "adamw", lora=True, branches=True),
            "generation": Trial("float32"),
            "quantized generation": Trial("float32", quantizations=QUANTIZED),
        }
    # The heads are those of the presets, and of Llama 3 at 8B.
    small = Trial(precision, vocab_size=GPU_VOCAB)
    large = replace(small, head_dim=128, group_size=4, quantizations=QUANTIZED)
    return {
        "pretraining": replace(small, optimizer="muon", compile=True),
        "QLoRA": replace(large, optimizer="adamw", lora=True),
        "compiled QLoRA": replace(large, optimizer="adamw", lora=True, compile=True),
        "newer families": replace(small, optimizer="adamw", lora=True, caps_logits=True, layers=NEWER_GPU_LAYERS),
        "answers to one prompt": replace(small, optimizer="adamw", lora=True, branches=True),
        "a cluster": replace(small, optimizer="adamw", lora=True, cluster=True),
        "quantized experts": replace(large, optimizer="adamw", lora=True, layers=(EXPERTS_LAYER,)),
        "an attention pattern": replace(small, optimizer="adamw", attention="pattern"),
        "quantized generation": replace(large, quantized_head=True, qk_norm=True, qkv_bias=True),
    }


def offloading_trials(device: Device) -> dict[str, Trial]:
    precision = device.half or "float32"
    to_disk = Offload(STREAMED_LAYERS, tables=True, activations="disk")
    trials = {"streamed QLoRA": Trial(precision, "adamw", lora=True, quantizations=QUANTIZED, offload=to_disk)}
    if device.kind not in ASYNC_DEVICES:
        return trials
    return trials | {
        "streaming from RAM": Trial.of_copies(precision, weights_in="ram"),
        "streaming from disk": Trial.of_copies(precision, weights_in="disk"),
        "offloaded pretraining": Trial(precision, "muon", offload=Offload(activations="ram", optimizer=True)),
    }


def check_every_path(device: Device) -> list[Check]:
    """One check for each path: that of the first trial in which it failed, or else of the first that reached it."""
    trials = typical_trials(device) | offloading_trials(device)
    by_name: dict[str, Check] = {}
    for title, checks in zip(trials, run_afresh(device, list(trials.values())), strict=True):
        for check in checks:
            first = by_name.setdefault(check.name, check)
            if not check.ok and (first.ok or first is check):
                by_name[check.name] = replace(check, problem=f"in {title}, {check.problem}")
    return list(by_name.values())


def environment(device: Device) -> dict[str, str]:
    """What a bug report needs, and nothing that names a user or a machine."""
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    return {"device": device.name, "hardware": device.label, "system": system} | versions(device)
