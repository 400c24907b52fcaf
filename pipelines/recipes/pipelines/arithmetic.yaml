# SFT and then GRPO on sums and differences of three-digit numbers, from the extra `reasoning-gym`. SFT teaches the
# form of the answer, so what GRPO gains is arithmetic. It takes under 20 minutes on two CPU cores.
# Has been run: as shipped, on a CPU
shared:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    validation: &problems
      name: reasoning-gym
      subset: chain_sum
      options: &size {min_terms: 2, max_terms: 2, min_digits: 3, max_digits: 3, size: 400}
  environment: {type: math}
  rollout: {max_new_tokens: 8}
  checkpoint: {every: 50, keep: 2}
stages:
  sft:
    data:
      train: {<<: *problems, options: {<<: *size, size: 256, seed: 1000000}}
    algorithm: {type: sft}
    train:
      steps: 16
      batch_size: 16
      optimizer: {lr: 1.0e-4}
      schedule: {warmup: 2, decay: linear}
    validation: {every: 16, max_rows: 32}
  grpo:
    data:
      train: {<<: *problems, options: {<<: *size, size: 2400}}
    algorithm: {type: grpo}
    rollout: {prompts_per_step: 16, samples_per_prompt: 8}
    train:
      steps: 150
      optimizer: {lr: 2.0e-5}
    validation: {every: 25}
