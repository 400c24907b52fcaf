# SFT with LoRA on worked answers to generated word problems, sized for a CPU.
# Has been run: as shipped, on a CPU
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32
  lora: {rank: 8, alpha: 16}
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
  optimizer: {lr: 1.0e-3}
  schedule: {warmup: 2, decay: cosine, final_factor: 0.1}
checkpoint:
  keep: 2
