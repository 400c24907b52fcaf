stages:
  prepare:
    cmd: python prepare.py
    deps: [prepare.py, data/raw.jsonl]
    outs: [data/train.jsonl, data/validation.jsonl]
  train:
    # The same inputs give the same run directory, so an interrupted `dvc repro` continues.
    cmd: pawl train recipe.yaml --run-dir 'runs/{hash}' --output model
    deps: [data/train.jsonl, reward.py]
    params:
      - recipe.yaml: [seed, model, data, environment, algorithm, rollout, train, resources]
    outs: [model]
  evaluate:
    cmd: pawl eval recipe.yaml --model model --output metrics.json
    deps: [model, data/validation.jsonl, reward.py]
    params:
      - recipe.yaml: [seed, model, data, environment, rollout, validation]
    metrics:
      - metrics.json: {cache: false}
