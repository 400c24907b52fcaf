# Each stage reads earlier models from results/, and writes its own result there. Its run is kept in runs/pipeline/
# under a hash of its inputs, so an interrupted `dvc repro` continues.
stages:
  prepare:
    cmd: python prepare.py
    deps: [prepare.py, data/raw.jsonl]
    outs: [data/sft, data/dpo, data/grpo]
  sft:
    cmd: pawl pipeline pipeline.yaml --stage sft --results results
    deps: [data/sft/train.jsonl]
    params:
      - pipeline.yaml: [shared, stages.sft]
    outs: [results/sft]
  dpo:
    cmd: pawl pipeline pipeline.yaml --stage dpo --results results
    deps: [results/sft, data/dpo/train.jsonl]
    params:
      - pipeline.yaml: [shared, stages.dpo]
    outs: [results/dpo]
  grpo:
    cmd: pawl pipeline pipeline.yaml --stage grpo --results results
    deps: [results/dpo, data/grpo/train.jsonl, reward.py]
    params:
      - pipeline.yaml: [shared, stages.grpo]
    outs: [results/grpo]
  compare:
    cmd: pawl pipeline pipeline.yaml --stage compare --results results
    deps: [results/sft, results/dpo, results/grpo, data/grpo/validation.jsonl, reward.py]
    params:
      - pipeline.yaml: [shared, stages.grpo, stages.compare]
    outs: [results/compare/samples.jsonl]
    metrics:
      - results/compare/metrics.json: {cache: false}
