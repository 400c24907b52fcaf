"""The library: records, recipes, data, maths, trainers, engines and storage, free of any orchestration."""
