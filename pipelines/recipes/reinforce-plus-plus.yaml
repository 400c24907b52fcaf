# REINFORCE++ on generated word problems, sized for a CPU.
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
  type: reinforce_plus_plus
rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 16
train:
  steps: 20
  microbatch_tokens: 1024
  optimizer: {lr: 1.0e-5}
checkpoint:
  keep: 2
