# GRPO with QLoRA on one GPU of 24 GB (`pip install 'pawl-rl[qlora]'`).
# Sized by calculation (docs/lora.md); it has not been run.
# Has been run: never
model:
  name: Qwen/Qwen3-8B
  max_length: 1536
  chat_template_kwargs: {enable_thinking: false}
  lora: {rank: 16, alpha: 32, base: nf4, export_merged: false}
data:
  train: {name: openai/gsm8k, subset: main, split: train}
  validation: {name: openai/gsm8k, subset: main, split: test}
  prompt_template: "{prompt}\nReason step by step, and put the final answer in \\boxed{}."
algorithm:
  type: grpo
  kl_coef: 0.01
rollout:
  prompts_per_step: 12
  samples_per_prompt: 8
  max_new_tokens: 1024
  engine: {max_sequences: 48}
train:
  steps: 200
  microbatch_tokens: 4096
  activation_checkpointing: true
  optimizer: {lr: 1.0e-5}
  schedule: {warmup: 10}
resources:
  gpus_per_node: 1
