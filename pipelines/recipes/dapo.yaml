# DAPO on generated word problems, sized for a CPU.
# Has been run: only with a tiny model
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32
data:
  train: word-problems
  validation: word-problems
  system_prompt: Answer in one short sentence.
environment:
  type: math
algorithm:
  type: dapo
  dynamic_sampling: {max_rounds: 4}
  shaping:
    scale_to: [-1, 1]
    overlong_buffer: 2
    overlong_penalty: 0.25
rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 16
train:
  steps: 20
  batch_size: 32  # This gives two updates a step. With only one, the probability ratio would always be 1.
  microbatch_tokens: 1024
  optimizer: {lr: 5.0e-6}
checkpoint:
  keep: 2
