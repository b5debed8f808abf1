# GRPO with two checkable rewards: for the right number, and for ending after one sentence. The model is shown no answer.
#
#   python examples/orders.py
#   homespun train --config recipes/rewards.yaml --data orders.jsonl
#   homespun compare rewards --data orders-test.jsonl --metric number --max-tokens 48
name: rewards
model: HuggingFaceTB/SmolLM2-135M-Instruct
reward: [examples/orders.py:right_number, examples/orders.py:one_sentence]
batch_size: 4
group_size: 8
max_new_tokens: 12
lr: 5.0e-4
steps: 30
eval_every: 15
