"""`pawl eval` and `pawl export`, on a finished run and on plain models."""

import json
import math
import shutil
import statistics

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from pawl import pipelines
from pawl.cli.commands.evaluate import evaluation_report
from pawl.cli.main import main
from pawl.components.errors import InputError
from pawl.components.records import Sampling
from pawl.components.trainers.snapshot import StoredSnapshot
from pawl.pipelines.commands.evaluate import score_models
from tests.family import family_recipe
from tests.reference import plain_logprobs, plain_reply
from tests.runs import final_weights, read_lines, untimed_metrics, write_recipe
from tests.tiny import save_tiny_model, write_rows


def test_a_run_and_its_checkpoint_score_as_they_did_in_training(unbroken):
    lines = untimed_metrics(unbroken)
    for source, step in ((unbroken, 7), (unbroken / "checkpoints/step-000006", 6)):
        expected = {name: value for name, value in lines[step].items() if name.startswith("validation/")}
        assert pipelines.evaluate(source).items() >= expected.items()


def test_two_models_side_by_side_with_every_sample(unbroken, tmp_path, capsys):
    files = ["--samples", f"{tmp_path}/samples.jsonl", "--output", f"{tmp_path}/figures.json"]
    assert main(["eval", str(unbroken), "--against", "base", "-k", "16", *files]) == 0
    rows, figures = read_lines(tmp_path / "samples.jsonl"), json.loads((tmp_path / "figures.json").read_text())
    for section, model in (("validation", str(unbroken)), ("against", "base")):
        by_row = [[x["reward"] for x in rows if (x["model"], x["row"]) == (model, row)] for row in range(6)]
        assert [len(rewards) for rewards in by_row] == [16] * 6
        assert figures[f"{section}/accuracy"] == pytest.approx(statistics.fmean(map(statistics.fmean, by_row)))
        assert figures[f"{section}/pass@16"] == statistics.fmean(map(any, by_row)) > figures[f"{section}/pass@1"]
        assert figures[f"{section}/accuracy_low"] < figures[f"{section}/accuracy"] < figures[f"{section}/accuracy_high"]
    difference = figures["validation/accuracy"] - figures["against/accuracy"]
    assert figures["difference/accuracy/mean"] == pytest.approx(difference) != 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("95% interval", "majority@16", "sign test"))
    assert "accuracy" not in printed  # The toy's reward gives partial credit.


def test_a_plain_model_needs_only_rows_and_the_batch_size_changes_nothing(toy, tmp_path):
    rows = write_rows(tmp_path / "sums.jsonl", [{"question": f"{n} and 1", "answer": n + 1} for n in range(7)])
    model, settings = toy["model"]["name"], ("rollout.max_new_tokens=2", "model.precision=float32")
    whole, single = (
        pipelines.evaluate(model, *settings, f"rollout.engine.max_sequences={size}", data=rows, k=32)
        for size in (64, 1)
    )
    assert whole == single
    assert (whole["validation/samples"], whole["validation/accuracy"] > 0) == (7, True)


def test_an_sft_recipe_gives_the_plain_loss(toy, tmp_path):
    recipe, overrides = family_recipe("sft", toy, tmp_path)
    result = pipelines.evaluate(recipe, *overrides, model=tmp_path / "sharp")
    module, tokenizer = (kind.from_pretrained(tmp_path / "sharp") for kind in (AutoModelForCausalLM, AutoTokenizer))
    logprobs = []
    for row in read_lines(tmp_path / "sft-validation.jsonl"):
        ids = tokenizer.apply_chat_template(row["messages"])["input_ids"]
        trained = [place in (7, 8, 9, 10) or place >= len(ids) - 3 for place in range(len(ids))]
        logprobs.append(plain_logprobs(module, ids, trained, Sampling()))
    assert result["validation/loss"] == pytest.approx(-torch.cat(logprobs).mean().item(), rel=1e-5)


@pytest.mark.workflow
def test_an_sft_recipe_shows_what_each_model_writes_beside_the_expected_answer(toy, tmp_path, capsys):
    recipe, overrides = family_recipe("sft", toy, tmp_path, "data.system_prompt=be brief")
    sharp, files = tmp_path / "sharp", ["--samples", f"{tmp_path}/samples.jsonl", "--output", f"{tmp_path}/out.json"]
    command = ["eval", write_recipe(tmp_path, recipe), *overrides, "--model", str(sharp), "--against", "base"]
    assert main([*command, *files, "--json"]) == 0
    result, rows = json.loads(capsys.readouterr().out), read_lines(tmp_path / "sft-validation.jsonl")
    generations = result.pop("generations")
    assert [(x["row"], x["prompt"], x["expected"]) for x in generations] == [(n, "again", "no") for n in range(4)]
    prompt = [{"role": "system", "content": "be brief"}, *rows[3]["messages"][:-1]]
    written = [plain_reply(model, prompt, tokens=64) for model in (sharp, toy["model"]["name"])]
    assert [generations[3]["completion"], generations[3]["against"]["completion"]] == written
    assert [x["completion"] for x in read_lines(tmp_path / "samples.jsonl") if x["row"] == 3] == written
    assert result == json.loads((tmp_path / "out.json").read_text())
    printed = evaluation_report(result | {"generations": [generations[3] | {"prompt": "\x1b[2J"}]}, ["new", "base"])
    assert all(text in printed for text in ("prompt:   \\x1b[2J", "expected: no", written[0].split()[0], "base:"))


@pytest.mark.workflow
def test_pairs_and_running_text_are_answered_and_retraining_writes_nothing(toy, tmp_path):
    recipe, overrides = family_recipe("dpo", toy, tmp_path)
    (pair,) = pipelines.evaluate(recipe, *overrides, show=1)["generations"]
    assert (pair["prompt"], pair["expected"], pair["rejected"]) == ("k 1", "111", "xyk")
    labelled = [{"prompt": x, "completion": x * 2, "label": x != "a"} for x in "abc"]
    kto = pipelines.evaluate(recipe, "algorithm.type=kto", data=write_rows(tmp_path / "kto.jsonl", labelled), show=4)
    assert [x["expected"] for x in kto["generations"]] == ["bb", "cc"]
    with pytest.raises(InputError, match="writes text"):
        pipelines.evaluate(recipe, "algorithm.type=reward_model", show=1)
    recipe, overrides = family_recipe("sft", toy, tmp_path)
    rows = write_rows(tmp_path / "text.jsonl", [{"text": "abcdefgh"}])
    (text,) = pipelines.evaluate(recipe, *overrides, data=rows, show=4)["generations"]
    assert (text["prompt"], text["expected"]) == ("abcd", "efgh")
    assert "completion" not in score_models(recipe, overrides, ["base"])[0].samples[0]


def test_other_rows_are_read_and_graded_as_the_recipe_s_own(toy, tmp_path):
    toy = toy | {"model": {"name": str(save_tiny_model(tmp_path)), "precision": "float32"}}  # It heeds its prompt.
    own = {"name": "moved.jsonl", "environment": toy["environment"], "system_prompt": "be brief"}
    recipe = {key: toy[key] for key in ("model", "rollout")} | {"data": {"train": own, "validation": own}}
    expected = pipelines.evaluate(toy, "data.system_prompt=be brief", k=8)
    assert pipelines.evaluate(recipe, data=toy["data"]["validation"], k=8) == expected != pipelines.evaluate(toy, k=8)


def test_pairs_are_compared_by_loss_since_the_base_model_only_ties(toy, tmp_path):
    recipe, overrides = family_recipe("dpo", toy, tmp_path)
    result = pipelines.evaluate(recipe, *overrides, model=toy["model"]["name"], against="base")
    assert result["against/loss"] == pytest.approx(math.log(2))
    assert result["difference/loss/mean"] == pytest.approx(result["validation/loss"] - math.log(2))


def test_an_export_holds_the_checkpoint_s_weights_and_its_lineage(unbroken, tmp_path):
    assert main(["export", str(unbroken), f"{tmp_path}/six", "--step", "6"]) == 0
    saved = StoredSnapshot(unbroken / "checkpoints/step-000006")
    for name, weight in AutoModelForCausalLM.from_pretrained(tmp_path / "six").named_parameters():
        assert weight.equal(saved.read(f"weights/{name}"))
    assert AutoTokenizer.from_pretrained(tmp_path / "six").chat_template
    card, lineage = (tmp_path / "six/README.md").read_text(), json.loads((unbroken / "lineage.json").read_text())
    assert yaml.safe_load(card.split("---")[1])["tags"] == ["pawl", "grpo"]
    assert all(text in card for text in (*lineage["hashes"].values(), "after 6 steps", "algorithm.kl_coef: 0.1"))
    assert str(tmp_path.parent) not in card


def test_a_damaged_model_is_made_again_from_its_checkpoint_and_a_damaged_checkpoint_is_refused(unbroken, tmp_path):
    run_dir = shutil.copytree(unbroken, tmp_path / "run")
    (run_dir / "model/tokenizer.json").write_bytes(b"")
    pipelines.export(run_dir, tmp_path / "new/model")
    assert (tmp_path / "new/model/tokenizer.json").read_bytes() == (unbroken / "model/tokenizer.json").read_bytes()
    torch.testing.assert_close(final_weights(tmp_path / "new"), final_weights(unbroken), atol=0, rtol=0)
    file = next(run_dir.glob("checkpoints/step-000003/*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    assert main(["export", str(file.parent), f"{tmp_path}/three"]) == 2
    assert not (tmp_path / "three").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("export {run} {tmp}/out --step 5", "no checkpoint of step 5. It has 3, 6 to 7"),
        ("export {run} {run}", "exists already"),
        ("export {tmp} {tmp}/out", "neither a run directory"),
        ("export {run} {tmp}/out --step 6 model.name={run}/model", "not the one that"),
        ("export {run} {tmp}/out train.steps=2", "accepts only"),
        ("eval {run}/model", "--data"),
        ("eval {run} --against ./absent", "./absent is not a folder"),
        ("eval {run} --data {tmp}/absent.jsonl", "absent.jsonl"),
        ("eval {run} --samples {tmp}", "not a plain file"),
        ("eval {run} --output {run}/lineage.json", "among the files of the run"),
        ("eval {run} --output {tmp}/same --samples {tmp}/same", "two files"),
        ("eval {run} -k 0", "at least 1"),
        ("eval {tmp}/absent.yaml", "no such file"),
    ],
)
def test_bad_input_is_named(unbroken, tmp_path, capsys, command, message):
    assert main(command.format(run=unbroken, tmp=tmp_path).split()) == 2
    assert message in capsys.readouterr().err
