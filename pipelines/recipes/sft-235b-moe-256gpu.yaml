# SFT with Megatron Core on 32 nodes with 8 GPUs of 80 GB.
# Sized by calculation (docs/scaling.md); it has not been run. Put your own conversations in place of the data.
# Has been run: never
model:
  name: Qwen/Qwen3-235B-A22B
  max_length: 8192
  freeze_router: true
data:
  train: {name: openai/gsm8k, subset: main, split: train}
  validation: {name: openai/gsm8k, subset: main, split: test}
algorithm:
  type: sft
train:
  epochs: 2
  batch_size: 2048
  microbatch_tokens: 4096
  activation_checkpointing: true
  optimizer: {lr: 5.0e-6}
  schedule: {decay: cosine, final_factor: 0.1}
  backend:
    type: megatron
    tensor_parallel: 2
    sequence_parallel: true
    expert_parallel: 8
    pipeline_parallel: 8
    first_stage_layers: 11    # The six stages between get 12 layers each, which makes the model's 94.
    last_stage_layers: 11
    overlap: true
resources:
  nodes: 32
  gpus_per_node: 8
