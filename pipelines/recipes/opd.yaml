# On-policy distillation across tokenizers: the teacher scores the student's text, chunk by chunk. Sized for a CPU.
# Has been run: as shipped, on a CPU
model:
  name: distilbert/distilgpt2
  precision: float32
data:
  train: word-problems
  validation: word-problems
  system_prompt: Answer in one short sentence.
environment:
  type: math  # The reward only reports accuracy. Set algorithm.reward_coef to train on it too.
algorithm:
  type: opd
  teachers: HuggingFaceTB/SmolLM2-360M-Instruct
  advantage: {whiten: true}  # The raw advantages are nearly all negative, so centring them speeds up learning.
rollout:
  prompts_per_step: 8
  samples_per_prompt: 4
  max_new_tokens: 24
train:
  steps: 20
  microbatch_tokens: 1024
  optimizer: {lr: 2.0e-5}
  schedule: {warmup: 2, decay: cosine, final_factor: 0.1}
validation:
  every: 20
checkpoint:
  keep: 2
