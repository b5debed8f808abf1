# The same model with 4-bit frozen weights. The whole process stays under a gigabyte on a CPU.
#
#   homespun train --config recipes/chat-in-1gb.yaml --data chats.jsonl
name: chat-in-1gb
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: qlora
seq_len: 512
epochs: 1
memory_limit: 1GB
