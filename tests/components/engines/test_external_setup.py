"""All that surrounds vLLM and SGLang and can be tested without them."""

import os
import signal
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from pawl import pipelines
from pawl.cli.main import main
from pawl.components.config.engine import EngineSettings, Fp8Settings, SpeculationSettings
from pawl.components.config.schema import ValidationSettings
from pawl.components.engines.capabilities import engine_conflicts
from pawl.components.engines.external.child.buckets import read_bucket
from pawl.components.engines.external.environment import CPU_MARKER, find_environment
from pawl.components.engines.external.weights import Staging
from pawl.components.engines.spec import EngineLaunch
from pawl.components.errors import InputError
from tests.external_engines import assert_gone, engine_arguments, family_of
from tests.tiny import save_tiny_model

LAUNCH = EngineLaunch(
    folder="model", dtype="bfloat16", max_length=100, gpu_fraction=0.5, awaits_weights=True, drafter="drafter"
)


def conflicts(recipe, **settings):
    rollout = replace(recipe.rollout, engine=EngineSettings(**settings))
    return "\n".join(engine_conflicts(replace(recipe, rollout=rollout)))


def test_a_missing_engine_gives_the_command_that_installs_it():
    with pytest.raises(InputError, match=r"not installed .* `pawl engine install sglang`"):
        find_environment(EngineSettings(type="sglang"))
    with pytest.raises(InputError, match=r"rollout\.engine\.python: cannot use /no/python .* install vllm"):
        find_environment(EngineSettings(type="vllm", python="/no/python"))


def test_the_environment_in_pawls_home_is_found_and_its_version_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("PAWL_HOME", str(tmp_path))
    venv.create(folder := tmp_path / "engines/vllm", symlinks=True)
    (record := next(folder.glob("lib/*/site-packages")) / "vllm-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: vllm\nVersion: 0.9.0\n")
    with pytest.raises(InputError, match=r"needs vllm 0\.35\.0, and .* has 0\.9\.0"):
        find_environment(EngineSettings(type="vllm"))
    (record / "METADATA").write_text("Name: vllm\nVersion: 0.35.0+cpu\n")
    found = find_environment(EngineSettings(type="vllm"))
    assert (found.python, found.uses_stand_ins) == (folder / "bin/python", False)
    (folder / CPU_MARKER).touch()
    assert find_environment(EngineSettings(type="vllm")).uses_stand_ins


def test_installing_leaves_a_folder_in_use_alone(tmp_path, capsys):
    (tmp_path / "notes.txt").touch()
    assert main(["engine", "install", "vllm", "--path", str(tmp_path)]) == 2
    assert "not an empty folder" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("method", ["ngram", "eagle3"])
def test_an_option_either_reaches_the_engine_or_is_refused_by_name(recipe_with, engine, method):
    settings, recipe = EngineSettings(type=engine, speculation=SpeculationSettings(method=method)), recipe_with()
    for launch in (LAUNCH, replace(LAUNCH, gpu_fraction=None)):
        for name in [*engine_arguments(settings, launch), "cpu_offload_gb"]:
            arrives = engine_arguments(replace(settings, options={name: "mine"}), launch)[name] == "mine"
            found = conflicts(recipe, type=engine, speculation=settings.speculation, options={name: "mine"})
            assert arrives != (name in found), name


def test_only_the_policy_starts_blank():
    drafting = SpeculationSettings(method="draft_model", model="drafter")
    vllm, sglang = (engine_arguments(EngineSettings(type=x, speculation=drafting), LAUNCH) for x in ("vllm", "sglang"))
    assert vllm["load_format"] == sglang["load_format"] == "dummy"
    assert vllm["speculative_config"]["draft_load_config"] == {"load_format": "auto"}
    assert sglang["speculative_draft_load_format"] == "auto"


def test_on_a_gpu_the_share_is_always_set_and_sleep_keeps_only_what_no_update_brings():
    drafting = SpeculationSettings(method="draft_model", model="drafter")
    vllm, sglang = (engine_arguments(EngineSettings(type=x, speculation=drafting), LAUNCH) for x in ("vllm", "sglang"))
    assert vllm["gpu_memory_utilization"] == sglang["mem_fraction_static"] == 0.5
    assert vllm["sleep_preserve_parameter_names"] == ["draft.*"]
    assert sglang["enable_draft_weights_cpu_backup"] and not sglang["enable_weights_cpu_backup"]
    assert engine_arguments(EngineSettings(type="sglang", fp8=Fp8Settings()), LAUNCH)["enable_weights_cpu_backup"]
    assert "gpu_memory_utilization" not in engine_arguments(
        EngineSettings(type="vllm"), replace(LAUNCH, gpu_fraction=None)
    )


def test_what_would_make_logprobs_wrong_is_refused(recipe_with):
    drafting, filtered = {"speculation": SpeculationSettings()}, recipe_with("rollout.top_p=0.9")
    assert "top_k or top_p" in conflicts(filtered, type="sglang", **drafting)
    validating = replace(recipe_with(), validation=ValidationSettings(temperature=1, top_k=4))
    assert "top_k or top_p" in conflicts(validating, type="sglang", **drafting)
    assert not conflicts(filtered, type="vllm", **drafting) + conflicts(filtered, type="sglang")
    assert "rollout.temperature" in conflicts(recipe_with("rollout.temperature=2.5"), type="vllm")
    assert "load_format" in conflicts(filtered, type="vllm", fp8=Fp8Settings(), options={"load_format": "auto"})


def test_buckets_of_any_types_and_sizes_cross_and_leave_no_file_open():
    staging, files = Staging(torch.device("cpu")), len(list(Path("/proc/self/fd").iterdir()))
    small = {"a": torch.randn(3).to(torch.float8_e4m3fn), "b": torch.randn(5, 7).T, "c": torch.tensor(4)}
    buckets = [small, {"d": torch.randn(300, 9).bfloat16()}, {"e": torch.ones(2)}]
    arrived = [dict(read_bucket(staging.write(bucket))) for bucket in buckets]
    staging.release()
    torch.testing.assert_close(arrived, buckets, rtol=0, atol=0)
    assert len(list(Path("/proc/self/fd").iterdir())) == files


PARENT = """
import os, sys
from pathlib import Path
from pawl.components.engines.external.process import EngineProcess
child = EngineProcess("engine", Path(sys.argv[1]), "unused", dict(os.environ), 1)
print(child.pid, flush=True)
sys.stdin.read()
"""


def test_stopped_descendants_end_when_their_parent_is_killed(tmp_path):
    (program := tmp_path / "engine").write_text(f'#!/bin/sh\ntrap "" HUP\nsleep 600 &\necho > {tmp_path}/up\nwait\n')
    program.chmod(0o755)
    os.mkfifo(tmp_path / "up")
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT, program], env=variables, **pipes) as parent:
        child = int(parent.stdout.readline())
        (tmp_path / "up").read_text()
        processes = family_of(child)
        os.killpg(child, signal.SIGSTOP)
        parent.kill()
    assert len(processes) == 2
    assert_gone(processes)


def test_a_model_that_the_engine_cannot_take_is_refused_by_the_check(toy, tmp_path):
    with pytest.raises(InputError, match="128"):
        pipelines.check(toy, "rollout.engine={type: vllm, fp8: {}}")
    model = save_tiny_model(tmp_path, "qwen3_moe", mlp_only_layers=[0])
    with pytest.raises(InputError, match="dense layers"):
        pipelines.check(toy, "rollout.engine.type=sglang", f"model.name={model}")
