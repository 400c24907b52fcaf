# SFT, then DPO, then GRPO, then an evaluation. dvc.yaml says which parts of this file each stage depends on.
shared:
  seed: 0
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    precision: float32
  data:
    system_prompt: Answer in one short sentence.
  train:
    microbatch_tokens: 1024
  checkpoint: {every: 5, keep: 2}

stages:
  sft:
    data: {train: data/sft/train.jsonl, validation: data/sft/validation.jsonl}
    algorithm: {type: sft}
    train:
      steps: 10
      batch_size: 16
      optimizer: {lr: 5.0e-5}
  dpo:
    data: {train: data/dpo/train.jsonl, validation: data/dpo/validation.jsonl}
    algorithm: {type: dpo, beta: 0.1}
    train:
      steps: 10
      batch_size: 16
      optimizer: {lr: 2.0e-6}
  grpo:
    data: {train: data/grpo/train.jsonl, validation: data/grpo/validation.jsonl}
    environment: {type: python, function: reward.py:score}
    algorithm: {type: grpo}
    rollout: {prompts_per_step: 8, samples_per_prompt: 8, max_new_tokens: 24}
    train:
      steps: 10
      optimizer: {lr: 1.0e-5}
  compare:
    evaluate: {model: stage:grpo, against: stage:sft}
