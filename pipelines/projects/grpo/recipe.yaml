# dvc.yaml says which sections of this file each stage depends on.
seed: 0
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32
data:
  train: data/train.jsonl
  validation: data/validation.jsonl
  system_prompt: Answer in one short sentence.
environment:
  type: python
  function: reward.py:score
algorithm:
  type: grpo
rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 16
train:
  steps: 10
  microbatch_tokens: 1024
  optimizer: {lr: 1.0e-5}
resources:
  gpus_per_node: auto
validation:
  every: 10
checkpoint:
  every: 5
  keep: 2
logging:
  model_name: my-model
