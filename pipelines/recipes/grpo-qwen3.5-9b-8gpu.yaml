# GRPO on Qwen3.5, a hybrid with gated delta-net layers, with FSDP2 and vLLM (`pawl engine install vllm`) on 8 GPUs of 80 GB.
# Sized by calculation (docs/scaling.md).
# Has been run: never
model:
  name: Qwen/Qwen3.5-9B
  max_length: 9216
data:
  train: {name: openai/gsm8k, subset: main, split: train}
  validation: {name: openai/gsm8k, subset: main, split: test}
  prompt_template: "{prompt}\nReason step by step, and put the final answer in \\boxed{}."
algorithm:
  type: grpo
rollout:
  prompts_per_step: 64
  samples_per_prompt: 16
  max_new_tokens: 8192
  engine: {type: vllm, max_sequences: 96, weight_bucket_mb: 512}
train:
  steps: 200
  microbatch_tokens: 16384
  activation_checkpointing: true
  optimizer: {lr: 1.0e-6}
  schedule: {warmup: 10}
resources:
  gpus_per_node: 8
