# DPO on generated word problems: the right operation is preferred to the wrong one.
# Has been run: as shipped, on a CPU
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32
data:
  train: {name: word-problems, subset: pairs}
  validation: {name: word-problems, subset: pairs}
  system_prompt: Answer in one short sentence.
algorithm:
  type: dpo
  beta: 0.1
train:
  steps: 20
  batch_size: 16
  microbatch_tokens: 1024
  optimizer: {lr: 5.0e-6}
  schedule: {warmup: 2, decay: cosine, final_factor: 0.1}
validation:
  max_rows: 64
checkpoint:
  keep: 2
