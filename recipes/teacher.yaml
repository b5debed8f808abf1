# A larger model teaches a smaller one to add, on rows of whose own answers a third are wrong.
# The second run is plain fine-tuning on the same rows, for the same steps. It scores higher: see docs/objectives.md.
#
#   python examples/sums.py
#   homespun train --config recipes/teacher.yaml --data sums.jsonl --teacher HuggingFaceTB/SmolLM2-360M-Instruct
#   homespun train --config recipes/teacher.yaml --data sums.jsonl --name no-teacher
#   homespun compare no-teacher teacher --data sums-test.jsonl --metric number --max-rows 80 --max-tokens 14
name: teacher
model: HuggingFaceTB/SmolLM2-135M-Instruct
batch_size: 8
epochs: 1
eval_every: 0
