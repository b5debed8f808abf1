"""Pretraining transformers' Llama with fused AdamW and fused attention."""

import json
import sys
import time
from types import SimpleNamespace

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

job = SimpleNamespace(**json.loads(sys.argv[1]))
device = torch.device(job.device)
batches = torch.from_numpy(np.load(job.batches)).long()
model = LlamaForCausalLM(LlamaConfig(**job.config, use_cache=False, attn_implementation="sdpa")).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95), fused=True)
forward = torch.compile(model, dynamic=False) if job.compile else model


def step(batch, micro_batch):
    start = time.perf_counter()
    for rows in batch.to(device).split(micro_batch):
        with torch.autocast(device.type, getattr(torch, job.precision), enabled=job.precision != "float32"):
            loss = forward(input_ids=rows, labels=rows).loss
        (loss * len(rows) / len(batch)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    next(model.parameters()).view(-1)[0].item()  # waits for a GPU
    return time.perf_counter() - start


result = {
    "seconds": [step(batch, job.micro_batch) for batch in batches],
    "tokens": [batch.numel() for batch in batches],
}
if device.type == "cuda":
    result["peak_bytes"] = torch.cuda.max_memory_reserved()
print(json.dumps(result))
