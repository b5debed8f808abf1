# mlx-pretrain's own example: a 2M-parameter Llama on 200M tokens of FineWeb-Edu. mlx-pretrain reports
# 31.6% on ARC-Easy for it. This recipe has NOT been run at its full size, or against the real Hugging Face hub.
#
#   homespun train --config recipes/fineweb-edu-2m.yaml
#   homespun eval --run fineweb-edu-2m --tasks arc_easy
name: fineweb-edu-2m
model: 2m
tie_embeddings: true
data: hf:HuggingFaceFW/fineweb-edu:sample-10BT
tokens: 200M
seq_len: 1024
batch_size: 16
