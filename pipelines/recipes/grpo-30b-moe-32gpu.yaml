# GRPO on a mixture of experts, on 4 nodes with 8 GPUs of 80 GB. Each node holds a layer's experts while it computes.
# It samples with vLLM (`pawl engine install vllm`), in 8 replicas of 4 GPUs.
# Sized by calculation (docs/scaling.md); it has not been run.
# Has been run: never
model:
  name: Qwen/Qwen3-30B-A3B
  max_length: 4096
  freeze_router: true
data:
  train: {name: openai/gsm8k, subset: main, split: train}
  validation: {name: openai/gsm8k, subset: main, split: test}
  prompt_template: "{prompt}\nReason step by step, and put the final answer in \\boxed{}."
algorithm:
  type: gspo
rollout:
  prompts_per_step: 64
  samples_per_prompt: 16
  max_new_tokens: 2048
  engine: {type: vllm, tensor_parallel: 4, max_sequences: 128, weight_bucket_mb: 1024}
train:
  steps: 200
  batch_size: 512
  microbatch_tokens: 16384
  activation_checkpointing: true
  optimizer: {lr: 1.0e-6}
  schedule: {warmup: 10}
  backend: {type: torch, expert_parallel: 8}
resources:
  nodes: 4
  gpus_per_node: 8
