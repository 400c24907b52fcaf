# SFT with LoRA on the same pictures. For its accuracy: pawl eval pictures --model runs/pictures-sft --against base
# Has been run: as shipped, on a CPU
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  precision: float32
  max_length: 128
  vision:
    freeze: [tower]
    processor: {do_image_splitting: false, max_image_size: {longest_edge: 256}}  # Each picture takes 16 tokens.
  lora: {rank: 8, alpha: 16}
data:
  train: pictures
  validation: pictures
algorithm:
  type: sft
train:
  steps: 40
  batch_size: 8
  microbatch_tokens: 1024
  optimizer: {lr: 5.0e-4}
  schedule: {warmup: 2, decay: cosine, final_factor: 0.1}
validation:
  every: 40
checkpoint:
  every: 20
  keep: 2
