# DPO with LoRA on a small chat model, which learns to answer with the right name and nothing else.
#
#   python examples/preferences.py
#   homespun train --config recipes/preferences.yaml --data pairs.jsonl --val-data pairs-val.jsonl
#   homespun compare preferences --data pairs-test.jsonl --metric exact --max-tokens 16
name: preferences
model: HuggingFaceTB/SmolLM2-135M-Instruct
objective: dpo
nll_weight: 0.2
lr: 1.0e-4
seq_len: 128
epochs: 1
batch_size: 8
