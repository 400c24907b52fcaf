# GRPO on a vision-language model: counting the shapes of one colour in generated pictures, sized for a CPU.
# Has been run: as shipped, on a CPU
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  precision: float32
  max_length: 128
  vision:
    freeze: [tower]
    processor: {do_image_splitting: false, max_image_size: {longest_edge: 256}}  # Each picture takes 16 tokens.
data:
  train: pictures
  validation: pictures
environment:
  type: math
algorithm:
  type: grpo
rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 10
train:
  steps: 20
  microbatch_tokens: 1024
  optimizer: {lr: 1.0e-5}
validation:
  every: 10
checkpoint:
  every: 10
  keep: 2
