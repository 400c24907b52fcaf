# KTO on generated word problems, each with one answer that is labelled as right or wrong.
# Has been run: 9 of its 10 steps, on a CPU
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32
data:
  train: {name: word-problems, subset: labelled}
  validation: {name: word-problems, subset: labelled}
  system_prompt: Answer in one short sentence.
algorithm:
  type: kto
  beta: 0.1
train:
  steps: 10
  batch_size: 16
  microbatch_tokens: 1024
  optimizer: {lr: 2.0e-5}
  schedule: {warmup: 2, decay: cosine, final_factor: 0.1}
validation:
  max_rows: 32
checkpoint:
  keep: 2
