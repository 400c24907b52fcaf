# GRPO on Gemma 4, on 4 nodes with 8 GPUs of 80 GB.
# It samples with vLLM (`pawl engine install vllm`), in 8 replicas of 4 GPUs.
# Sized by calculation (docs/scaling.md).
# Has been run: never
model:
  name: google/gemma-4-31B-it
  max_length: 3072
data:
  train: {name: openai/gsm8k, subset: main, split: train}
  validation: {name: openai/gsm8k, subset: main, split: test}
  prompt_template: "{prompt}\nReason step by step, and put the final answer in \\boxed{}."
algorithm:
  type: grpo
rollout:
  prompts_per_step: 64
  samples_per_prompt: 16
  max_new_tokens: 2048
  engine: {type: vllm, tensor_parallel: 4, max_sequences: 64, weight_bucket_mb: 1024}
train:
  steps: 200
  microbatch_tokens: 16384
  activation_checkpointing: true
  optimizer: {lr: 1.0e-6}
  schedule: {warmup: 10}
resources:
  nodes: 4
  gpus_per_node: 8
