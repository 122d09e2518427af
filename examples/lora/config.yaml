# Needs `pip install transformers peft`, and downloads DistilGPT2 (350 MB) from the Hugging Face Hub.
# The frozen base is stored once, however many checkpoints are kept.
# `trainshed download JOB --format pretrained -o adapter` then gives the adapter alone.
# forecasts.jsonl was written by a language model.
name: lora
code: adapter.py
data:
  type: python
  factory: adapter:data
  train: forecasts.jsonl
  validation_fraction: 0.2
model: {type: python, factory: "adapter:model", args: {rank: 8}}
epochs: 6
batch_size: 8
optimizer:
  type: adamw
  clip_norm: 1
  learning_rate: {type: cosine, base: 3e-3}
evaluators: [{type: perplexity}]
