# mlx-pretrain's own example: a 2M-parameter Llama on 200M tokens of FineWeb-Edu. It reports 31.6% on ARC-Easy.
# NOT YET RUN at this size, and only against a stand-in for the hub.
#
#   homespun train --config recipes/fineweb-edu-2m.yaml
#   homespun eval --run fineweb-edu-2m --tasks arc_easy
name: fineweb-edu-2m
model: 2m
data: hf:HuggingFaceFW/fineweb-edu:sample-10BT
tokens: 200M
seq_len: 1024
batch_size: 16
