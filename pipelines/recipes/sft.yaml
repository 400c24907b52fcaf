# SFT on worked answers to generated word problems, sized for a CPU.
# Has been run: on a CPU, with other rows
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32
data:
  train: {name: word-problems, subset: solutions}
  validation: {name: word-problems, subset: solutions}
  system_prompt: Answer in one short sentence.
algorithm:
  type: sft
train:
  steps: 30
  batch_size: 16
  microbatch_tokens: 1024
  optimizer: {lr: 5.0e-5}
  schedule: {warmup: 2, decay: cosine, final_factor: 0.1}
checkpoint:
  keep: 2
