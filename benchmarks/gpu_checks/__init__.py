"""The checks of `benchmarks.gpu_check`. Each `check(setting, metrics)` fills `metrics`, and raises if it fails."""
