# PPO on generated word problems. The critic is a second model; algorithm.critic.kind=head is half the work.
# Has been run: as shipped, on a CPU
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
  type: ppo
  critic:
    warmup_steps: 1
    optimizer: {lr: 3.0e-5}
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
