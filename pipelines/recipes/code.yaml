# GRPO on small Python functions, checked by unit tests in a sandbox. It needs bubblewrap.
# Has been run: as shipped, on a CPU
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32
  max_length: 256
data:
  train: list-functions
  validation: list-functions
  system_prompt: Reply with Python code only.
environment:
  type: code
  time_limit: 3
algorithm:
  type: grpo
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 64
train:
  steps: 10
  microbatch_tokens: 1024
  optimizer: {lr: 1.0e-5}
validation:
  every: 5
  max_rows: 64
checkpoint:
  every: 5
  keep: 2
