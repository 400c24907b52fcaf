# GRPO on an agent that is written with the openai client. It needs: pip install 'pawl-rl[agents]'
# Has been run: as shipped, on a CPU
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32
  max_length: 256
data:
  train: word-problems
  validation: word-problems
environment:
  type: agent
  function: pawl.pipelines.example_agent:run
algorithm:
  type: grpo
rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 16
train:
  steps: 10
  microbatch_tokens: 1024
  optimizer: {lr: 1.0e-5}
validation:
  every: 5
checkpoint:
  every: 5
  keep: 2
