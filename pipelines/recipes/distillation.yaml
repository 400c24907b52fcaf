# On-policy distillation: the student answers word problems, and matches the teacher's top k. Sized for a CPU.
# Has been run: as shipped, on a CPU
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32
data:
  train: word-problems
  validation: word-problems
  system_prompt: Answer in one short sentence.
environment:
  type: math  # The reward only reports accuracy. Set algorithm.reward_coef to train on it too.
algorithm:
  type: distillation
  teachers: HuggingFaceTB/SmolLM2-360M-Instruct
rollout:
  prompts_per_step: 16
  samples_per_prompt: 1
  max_new_tokens: 24
train:
  steps: 20
  microbatch_tokens: 1024
  optimizer: {lr: 5.0e-5}
  schedule: {warmup: 2, decay: cosine, final_factor: 0.1}
validation:
  every: 20
checkpoint:
  keep: 2
