# dvc.yaml says which sections of this file each stage depends on.
seed: 0
model:
  name: distilbert/distilgpt2
  precision: float32
data:
  train: data/raw.jsonl
  validation_split: 0.1
  system_prompt: Answer in one short sentence.
algorithm:
  type: xtoken
  teachers:
    name: HuggingFaceTB/SmolLM2-360M-Instruct
    projection: projection.safetensors
train:
  steps: 20
  batch_size: 16
  microbatch_tokens: 1024
  optimizer: {lr: 1.0e-4}
resources:
  gpus_per_node: auto
validation:
  every: 10
checkpoint:
  every: 10
  keep: 2
logging:
  model_name: my-student
