# GRPO on generated word problems: a few minutes on two CPU cores, with nothing to download but the model.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32
data:
  train: word-problems
  validation: word-problems
environment:
  type: math
algorithm:
  type: grpo
rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 16
train:
  steps: 16
  microbatch_tokens: 1024
  optimizer: {lr: 1.0e-5}
validation:
  every: 8
checkpoint:
  every: 8
  keep: 1
