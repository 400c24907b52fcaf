# GRPO on generated word problems: a few minutes on two CPU cores, with nothing to download but the model.
# Has been run: as shipped, on a CPU
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: word-problems
  validation: word-problems
  system_prompt: Answer in one short sentence.
environment:
  type: math
algorithm:
  type: grpo
rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 16
train:
  steps: 20
  microbatch_tokens: 1024
  optimizer: {lr: 4.0e-5}  # In so few steps, smaller changes would be lost when weights are rounded to bfloat16.
  schedule: {decay: linear}
validation:
  every: 10
checkpoint:
  every: 10
  keep: 2
