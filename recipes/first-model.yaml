# Pretrains the smallest preset, and a tokenizer for it, in a few minutes on any machine.
#
#   homespun train --config recipes/first-model.yaml --data corpus.jsonl
name: first-model
model: 2m
minutes: 2.5
