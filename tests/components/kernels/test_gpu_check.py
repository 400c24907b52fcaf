"""`benchmarks.gpu_check` on a CPU, with none of the packages that a bare GPU host lacks."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.gpu_check import CHECKS

pytestmark = pytest.mark.gpu_path
BARE_HOST = 'import sys\nsys.modules.update(dict.fromkeys(["ray", "prefect", "pydantic", "mlflow"]))\n'


@pytest.fixture
def gpu_check(tmp_path, request):
    def run(*arguments, fault=""):
        (tmp_path / "sitecustomize.py").write_text(BARE_HOST + fault)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), ".types"])}
        command = [sys.executable, "-m", "benchmarks.gpu_check", tmp_path / "out", "--device=cpu", "--shape=tiny"]
        code = subprocess.run([*command, *arguments], cwd=request.config.rootpath, env=environment).returncode
        return code, json.loads((tmp_path / "out/gpu_check.json").read_text())

    return run


def test_every_check_passes_and_reports_its_figures(gpu_check):
    code, report = gpu_check()
    checks = report["checks"]
    statuses = {name: result["status"] for name, result in checks.items()}
    assert (code, statuses) == (0, dict.fromkeys(CHECKS, "passed") | {"cuda_tests": "skipped"}), checks
    (baseline,) = checks["baseline"]["steps"].values()
    assert baseline["trained_tokens"] == checks["steps"]["steps"][0]["trained_tokens"]
    assert report["speed"]["times_the_baseline"] > 0 and "targets" not in report["speed"]
    assert checks["steps"]["memory_gb"]["peak"] is None  # No figure is made up for a GPU.
    assert checks["weight_link"]["gb_per_second"].keys() >= {"link_same_device", "link_broadcast", "staging_host"}
    assert checks["layouts"]["relative_error"].keys() == {"fsdp2", "megatron"}
    for kind in ("qwen3_5_text", "nemotron_h"):
        assert checks["hybrid_steps"][kind]["seconds_a_step"] > 0 and checks["hybrid_decoding"][kind]["host_reads"] > 0
    assert checks["kernels"]["Nemotron-H 8B"].keys() == {"plain scans", "plain recurrent steps"}


def test_rounded_attention_scores_a_stale_state_and_a_lack_of_time_are_failures(gpu_check):
    fault = "from pawl.components.kernels import blocked_attention as plain\n"
    fault += "plain.float32_product = lambda left, right: (left @ right.mT).float()\n"
    fault += "from pawl.components.engines.native.state_cache import StateCache\nStateCache._fold = lambda *_: None"
    code, report = gpu_check("--only", "kernels", fault=fault)
    assert code == 1 and "plain attention is not used" in report["checks"]["kernels"]["reason"]
    assert report["checks"]["kernels"]["Qwen3.5 9B"].keys() == {"plain scans"}
    code, report = gpu_check("--only", "steps", "--minutes=0")
    assert code == 1 and "ran out of time" in report["checks"]["steps"]["reason"]
