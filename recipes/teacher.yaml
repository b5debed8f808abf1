# A larger model, fine-tuned on a few answers, teaches a smaller one on prompts that have none.
# `no-teacher` is plain fine-tuning for the same steps, from the same start.
#
#   python examples/aisles.py
#   homespun train --model HuggingFaceTB/SmolLM2-360M-Instruct --data aisles.jsonl --steps 100 --batch-size 4 --name large
#   homespun train --model HuggingFaceTB/SmolLM2-135M-Instruct --data aisles.jsonl --steps 100 --batch-size 4 --name small
#   homespun train --config recipes/teacher.yaml --continue-from small --teacher large --data aisles-prompts.jsonl
#   homespun train --continue-from small --steps 140 --name no-teacher
#   homespun compare no-teacher teacher --data aisles-test.jsonl --max-tokens 4
name: teacher
objective: distill
beta: 0
max_new_tokens: 2
steps: 140
batch_size: 4
eval_every: 0
