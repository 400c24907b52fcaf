# GRPO with FSDP2 and vLLM (`pawl engine install vllm`) on 8 GPUs of 80 GB.
# Sized by calculation (docs/scaling.md); it has not been run.
# Has been run: never
model:
  name: Qwen/Qwen3-8B
  max_length: 4096
data:
  train: {name: openai/gsm8k, subset: main, split: train}
  validation: {name: openai/gsm8k, subset: main, split: test}
  prompt_template: "{prompt}\nReason step by step, and put the final answer in \\boxed{}."
algorithm:
  type: grpo
  kl_coef: 0.01
rollout:
  prompts_per_step: 64
  samples_per_prompt: 16
  max_new_tokens: 2048
  engine: {type: vllm, max_sequences: 128, weight_bucket_mb: 512}
train:
  steps: 200
  microbatch_tokens: 16384
  activation_checkpointing: true
  optimizer: {lr: 1.0e-6}
  schedule: {warmup: 10}
resources:
  gpus_per_node: 8
