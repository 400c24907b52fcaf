# GRPO on grade-school maths, sized for a CPU. On a GPU, raise the rollout and choose a larger model.
# For local copies of the data, add: data.train=train.jsonl data.validation=test.jsonl
# Has been run: as shipped, on a CPU
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_length: 1024
data:
  train: {name: openai/gsm8k, subset: main, split: train}
  validation: {name: openai/gsm8k, subset: main, split: test}
  prompt_template: "{prompt}\nWork it out briefly, then give the final number."
environment:
  type: math
algorithm:
  type: grpo
  kl_coef: 0.01
rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 128
  temperature: 0.8
train:
  steps: 100
  microbatch_tokens: 1280
  optimizer: {lr: 3.0e-6}
validation:
  every: 25
  max_rows: 64
checkpoint:
  every: 10
  keep: 2
