# A 2M-parameter model from scratch, with a tokenizer of its own, in a few minutes on any machine.
#
#   homespun train --config recipes/first-model.yaml --data corpus.jsonl
name: first-model
model: 2m
minutes: 2.5
