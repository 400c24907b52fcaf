vars: [recipe.yaml]
stages:
  projection:
    # For a model in a folder, add its tokenizer's files as deps.
    cmd: pawl projection build "${model.name}" "${algorithm.teachers.name}" --output projection.safetensors
    outs: [projection.safetensors]
  distil:
    # The same inputs give the same run directory, so an interrupted `dvc repro` continues.
    cmd: pawl train recipe.yaml --run-dir 'runs/{hash}' --output model
    deps: [data/raw.jsonl, projection.safetensors]
    params:
      - recipe.yaml: [seed, model, data, algorithm, train, resources]
    outs: [model]
  evaluate:
    cmd: pawl eval recipe.yaml --model model --against base --output metrics.json
    deps: [model, data/raw.jsonl]
    params:
      - recipe.yaml: [model, data, validation]
    metrics:
      - metrics.json: {cache: false}
