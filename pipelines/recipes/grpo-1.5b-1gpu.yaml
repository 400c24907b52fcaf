# GRPO on one GPU of 80 GB. Sized by calculation (docs/scaling.md); it has not been run.
# Has been run: never
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
  max_length: 1024
data:
  train: {name: openai/gsm8k, subset: main, split: train}
  validation: {name: openai/gsm8k, subset: main, split: test}
  prompt_template: "{prompt}\nReason step by step, and put the final answer in \\boxed{}."
algorithm:
  type: grpo
  kl_coef: 0.01
rollout:
  prompts_per_step: 32
  samples_per_prompt: 16
  max_new_tokens: 512
  engine: {max_sequences: 512}
train:
  steps: 200
  microbatch_tokens: 8192
  optimizer: {lr: 1.0e-6}
  schedule: {warmup: 10}
resources:
  gpus_per_node: 1
