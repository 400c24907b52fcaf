# SimPO on generated word problems: the right operation is preferred, with no reference model.
# Has been run: as shipped, on a CPU
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32
data:
  train: {name: word-problems, subset: pairs}
  validation: {name: word-problems, subset: pairs}
  system_prompt: Answer in one short sentence.
algorithm:
  type: simpo
  beta: 2.0
  gamma: 1.0
train:
  steps: 10
  batch_size: 8
  microbatch_tokens: 1024
  optimizer: {lr: 2.0e-5}
  schedule: {warmup: 2, decay: cosine, final_factor: 0.1}
validation:
  max_rows: 32
checkpoint:
  keep: 2
