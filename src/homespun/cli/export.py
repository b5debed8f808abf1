"""`homespun export`."""

from dataclasses import asdict
from typing import Literal

import homespun
from homespun.cli.flags import Checkpoint, Device, Json, Offload, Run, TrustRemoteCode
from homespun.display.terminal import print_json, print_result


def export(
    *,
    run: Run,
    out_path: str,
    format: Literal["hf", "mlx", "gguf", "adapter", "mlx-adapter", "gguf-adapter"] = "hf",
    dtype: str | None = None,
    quant_bits: int | None = None,
    checkpoint: Checkpoint = "last",
    device: Device = "auto",
    memory_limit: str | None = None,
    offload: Offload = "auto",
    trust_remote_code: TrustRemoteCode = False,
    push: str | None = None,
    public: bool = False,
    json: Json = False,
) -> None:
    """Export a model for other tools, and check that the export gives the trained model's output.

    Args:
        out_path: The folder to write, which must be new or empty.
        format: hf (for transformers) and mlx (for mlx-lm) write the whole model, with any LoRA adapters merged.
            gguf is for llama.cpp and Ollama. adapter (for peft), mlx-adapter and gguf-adapter write the adapters alone.
        dtype: float32, bfloat16 or float16. For gguf also q8_0, or q6_k, q5_k_m or q4_k_m, which need llama.cpp.
            Default: float16 for gguf and quantized exports, otherwise float32.
        quant_bits: Quantize an mlx export to 4 or 8 bits.
        memory_limit: The most memory that checking the export may use. The default is the run's limit.
        push: Also upload the export to the Hugging Face Hub, as OWNER/NAME.
        public: Make the repository of --push public. It is private otherwise.
    """
    path = homespun.export(
        run,
        out_path,
        format=format,
        dtype=dtype,
        quant_bits=quant_bits,
        checkpoint=checkpoint,
        device=device,
        memory_limit=memory_limit,
        offload=offload,
        trust_remote_code=trust_remote_code,
        push=push,
        public=public,
    )
    if json:
        gain = asdict(path.gain) if path.gain else None
        print_json({"path": path, "bits_per_weight": path.bits_per_weight, "gain": gain, "url": path.url})
    else:
        print_result(path)
