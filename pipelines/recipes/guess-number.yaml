# GRPO on a puzzle of several turns: find one of seven numbers in three guesses, from "higher" and "lower".
# Has been run: as shipped, on a CPU
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32
  max_length: 256
data:
  train: secret-numbers
  validation: secret-numbers
  system_prompt: Reply with one number only.
environment:
  type: episode
  episode: guess_number
algorithm:
  type: grpo
rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 6
train:
  steps: 10
  microbatch_tokens: 1024
  optimizer: {lr: 1.0e-5}
validation:
  every: 5
checkpoint:
  every: 5
  keep: 2
