# Distillation across tokenizers on worked answers, sized for a CPU. First make the matrix:
#   pawl projection build distilbert/distilgpt2 HuggingFaceTB/SmolLM2-360M-Instruct
# Has been run: on a CPU, with other rows
model:
  name: distilbert/distilgpt2
  precision: float32
data:
  train: {name: word-problems, subset: solutions}
  validation: {name: word-problems, subset: solutions}
  system_prompt: Answer in one short sentence.
algorithm:
  type: xtoken
  teachers:
    name: HuggingFaceTB/SmolLM2-360M-Instruct
    projection: projection.safetensors
train:
  steps: 30
  batch_size: 16
  microbatch_tokens: 1024
  optimizer: {lr: 1.0e-4}
  schedule: {warmup: 2, decay: cosine, final_factor: 0.1}
validation:
  every: 30
checkpoint:
  keep: 2
