# GRPO on Nemotron 3 Nano, a hybrid of Mamba and experts, on 2 nodes with 8 GPUs of 80 GB.
# It samples with vLLM (`pawl engine install vllm`), in 8 replicas of 2 GPUs.
# Sized by calculation (docs/scaling.md).
# Has been run: never
model:
  name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
  max_length: 5120
  router_replay: true
data:
  train: {name: openai/gsm8k, subset: main, split: train}
  validation: {name: openai/gsm8k, subset: main, split: test}
  prompt_template: "{prompt}\nReason step by step, and put the final answer in \\boxed{}."
algorithm:
  type: grpo
rollout:
  prompts_per_step: 64
  samples_per_prompt: 16
  max_new_tokens: 4096
  engine: {type: vllm, tensor_parallel: 2, max_sequences: 128, weight_bucket_mb: 1024}
train:
  steps: 200
  microbatch_tokens: 16384
  activation_checkpointing: true
  optimizer: {lr: 1.0e-6}
  schedule: {warmup: 10}
  backend: {type: torch, expert_parallel: 8}
resources:
  nodes: 2
  gpus_per_node: 8
