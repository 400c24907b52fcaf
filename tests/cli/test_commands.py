import json
import socket
import subprocess
import sys

import pytest

from pawl.cli.main import main
from pawl.infra.cluster import ray_cluster as cluster_module
from tests.runs import pawl, write_recipe
from tests.tiny import write_rows


@pytest.fixture
def recipe(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_recipe(tmp_path, toy)


def test_the_driver_is_spared_the_imports_that_only_a_model_needs():
    modules = "pawl.cli.main, pawl.cli.run_summary, pawl.pipelines.commands.train, pawl.flows.training_run"
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"transformers.modeling_utils", "torch._dynamo", "torch.distributed.tensor", "peft"}.isdisjoint(loaded)
    assert "mlflow" not in loaded  # Until the first report.


def test_check_counts_rows_and_tokens(recipe, capsys):
    assert main(["check", recipe, "--json", "seed=3"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["recipe"]["seed"] == 3
    assert result["data"].items() >= {"train_rows": 20, "validation_rows": 6, "train_tokens": 20 * 7}.items()


def test_recipe_only_opens_nothing(recipe):
    assert main(["check", recipe, "--recipe-only", "model.name=./absent", "resources.gpus_per_node=32"]) == 0


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("train.stpes=1", "train.steps"),
        ("data.train=absent.jsonl", "absent.jsonl"),
        ("data.train=some/absent.jsonl", "absent.jsonl"),
        ("data.validation=bad.jsonl", "bad.jsonl, line 2"),
        ("model.name=./absent", "./absent"),
        ("model.name=.", "config.json"),
        ("model.chat_template=absent.jinja", "absent.jinja"),
        ("model.chat_template={% if %}", "chat template"),
        ("model.max_length=5", "model.max_length"),
        ("model.max_length=513", "context of 512"),
        ("rollout.stop_token_ids=[999]", "999"),
        ("model.chat_template={{ prompt }}", "renders it as nothing"),
        ("model.chat_template_kwargs={enable_thinking: 2026-01-01}", "quotes"),
        ("environment.function=absent.py:score", "absent.py"),
        ("environment.function=broken.py:score", "broken.py, line 1"),
    ],
)
def test_bad_input_exits_2_before_any_worker(
    recipe, command, override, named, tmp_path, capsys, monkeypatch, prefect_server
):
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    (tmp_path / "broken.py").write_text("import absent_package\n")
    monkeypatch.setattr(cluster_module, "ray_connection", lambda _: pytest.fail("Ray was started"))
    assert main([command, recipe, override]) == 2
    assert named in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("override", ["resources.gpus_per_node=512", "rollout.engine.python=absent-python"])
def test_check_knows_what_this_machine_lacks(recipe, override):
    result = pawl("check", recipe, override)
    assert (result.returncode, override.partition("=")[0] in result.stderr) == (2, True)


def test_a_prefect_server_that_is_down_is_named(recipe, capsys, monkeypatch, cluster):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{closed.getsockname()[1]}/api")
        assert main(["train", recipe]) == 2
    assert "PREFECT_API_URL" in capsys.readouterr().err


def test_score_keeps_order_and_marks_failures(recipe, tmp_path, capfd):
    (tmp_path / "noisy.py").write_text(
        "def score(prompt, text, row):\n    print(text)\n    return len(prompt) / int(text)"
    )
    rows = [{"prompt": "four", "completion": text, "error": "stale"} for text in ("2", "0", "8")]
    assert (
        main(["score", recipe, str(write_rows(tmp_path / "rows.jsonl", rows)), "environment.function=noisy.py:score"])
        == 0
    )
    lines = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    assert [(line["reward"], "error" in line) for line in lines] == [(2, False), (0, True), (0.5, False)]


def test_score_needs_no_model_and_checks_every_row_first(tmp_path, capsys):
    rows = [{"answer": "#### 18", "completion": "A: 18"}]
    assert main(["score", "gsm8k", str(write_rows(tmp_path / "rows.jsonl", rows)), "model.name=./absent"]) == 0
    assert json.loads(capsys.readouterr().out)["reward"] == 1
    assert main(["score", "gsm8k", str(write_rows(tmp_path / "rows.jsonl", [*rows, {"answer": 1}]))]) == 2
    out, err = capsys.readouterr()
    assert (out, "line 2" in err) == ("", True)


@pytest.mark.parametrize(("arguments", "named"), [("status .", "not a run"), ("train quikstart", "mean quickstart")])
def test_a_wrong_name_is_explained(arguments, named, capsys):
    assert main(arguments.split()) == 2
    assert named in capsys.readouterr().err
