"""The figures of the report, against counts of the same samples in plain Python."""

import json
import random
import re
import shutil
import tracemalloc
from collections import Counter, defaultdict
from dataclasses import replace
from statistics import correlation, fmean

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pawl import pipelines
from pawl.components.errors import InputError
from pawl.components.records import EpisodeRecord, Grade
from pawl.components.report.passing import PassRule
from pawl.components.report.run_figures import Limits, run_figures
from pawl.components.report.scan import scan
from pawl.components.report.tokens import LONGEST_SPAN, Speller
from pawl.components.storage.run_directory import RunDirectory
from pawl.pipelines.commands.report import leave_report
from tests.reported_runs import HOSTILE, data_of, group_of, write_collapsed_run, write_run
from tests.runs import read_lines
from tests.stored_runs import FORMAT_1, RUNS, copy_run

SMALL = Limits(points=10, mapped_prompts=7, unsolved_prompts=5, training_bytes=9000)


def training(run, limits=SMALL, **options):
    return run_figures(RunDirectory(run), limits, **options)["splits"]["training"]


def unsolved_rows(split):
    return sorted(int(row["row"]) for row in split["unsolved"]["rows"])


def rewrite(file, change):
    file.write_text("".join(json.dumps(change(row)) + "\n" for row in read_lines(file)))


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """Rows below 3 never pass, and row 3 passes in one sample of the whole run."""
    draw = random.Random(0)

    def group(step, row):
        rewards = [(row, step, index) == (3, 31, 2) or (row > 3 and draw.random() < row / 30) for index in range(4)]
        return group_of(row, *rewards, length=draw.randrange(1, 90), completion=f"Answer {step}/{row}.")

    steps = [[group(step, row) for row in range(step % 2, 30, 2)] for step in range(1, 51)]
    spike = lambda step: {"train/grad_norm": {17: 900.0, 18: None}.get(step, 1.0)}  # noqa: E731
    run = write_run(tmp_path_factory.mktemp("long") / "run", steps, metrics=spike)
    rows = [row | {"step": n} for n, file in RunDirectory(run).rollouts_files().items() for row in read_lines(file)]
    return run, rows


def test_never_solved_and_the_totals_count_every_sample_though_the_browser_has_few(long_run):
    run, rows = long_run
    split = training(run)
    assert 3 < len(split["browser"]["groups"]) < 20 < split["browser"]["candidates"] == split["groups"] == 750
    assert (unsolved_rows(split), split["unsolved"]["count"], split["gaps"]) == ([0, 1, 2], 3, [])
    assert "never solved" in {group["reason"] for group in split["browser"]["groups"]}
    for (first, last), totals in zip(*split["outcomes"].values(), strict=True):
        passes = Counter()
        for row in (x for x in rows if first <= x["step"] <= last):
            passes[row["group_id"]] += row["reward"]
        kinds = Counter({0: 0, 4: 2}.get(count, 1) for count in passes.values())
        assert totals == [kinds[0], kinds[1], kinds[2], 4 * len(passes), passes.total()]
    assert sum(totals[3] for totals in split["outcomes"]["totals"]) == len(rows)
    assert training(run) == split


def test_the_map_spans_the_pass_rates_with_exact_cells(long_run):
    run, rows = long_run
    rates = training(run)["pass_rates"]
    assert (len(rates["rows"]), rates["prompts"]) == (7, 30)
    overall = defaultdict(list)
    for row in rows:
        overall[row["row"]].append(row["reward"])
    shown = [fmean(overall[int(prompt["row"])]) for prompt in rates["rows"]]
    assert shown == sorted(shown, reverse=True) and (shown[0], shown[-1]) == (max(map(fmean, overall.values())), 0)
    for prompt in rates["rows"]:
        for period, graded, passed, _ in prompt["cells"]:
            first, last = rates["periods"][period]
            own = [x["reward"] for x in rows if x["row"] == int(prompt["row"]) and first <= x["step"] <= last]
            assert (graded, passed) == (len(own), sum(own))


def test_reward_against_length_covers_every_sample(long_run):
    run, rows = long_run
    found = training(run)["lengths"]
    for period in found["periods"]:
        own = [x for x in rows if period["steps"][0] <= x["step"] <= period["steps"][1]]
        lengths, rewards = [len(x["token_ids"]) - 2 for x in own], [x["reward"] for x in own]
        assert period["correlation"] == pytest.approx(correlation(lengths, rewards))
        assert sum(count for _, height, count in period["cells"] if height) == sum(rewards)
        for column, count, mean, _ in period["columns"]:
            inside = [r for n, r in zip(lengths, rewards, strict=True) if (n - 1) // found["width"] == column]
            assert (count, mean) == (len(inside), pytest.approx(fmean(inside)))
    assert [period["steps"] for period in found["periods"]] == [[1, 50], [1, 16], [35, 50]]


def test_a_thinned_curve_keeps_its_spikes_and_the_stages_add_up(long_run):
    figures = run_figures(RunDirectory(long_run[0]), SMALL)
    curve = figures["curves"]["train/grad_norm"]
    assert (curve["steps"][3], curve["high"][3], curve["values"][3], curve["not_finite"]) == (20, 900, 903 / 4, 1)
    assert len(curve["steps"]) == 10 and figures["clock"]["seconds"][-1] == 200
    assert figures["stages"] == {"generate": 150, "other": 50}


def test_match_searches_the_whole_run_and_changes_only_the_browser(long_run):
    split = training(long_run[0], match="ANSWER 31/3.")
    assert [(group["step"], group["row"]) for group in split["browser"]["groups"]] == [(31, "3")]
    assert split | {"browser": None} == training(long_run[0]) | {"browser": None}


def test_the_scan_keeps_numbers_and_no_text(tmp_path):
    run = write_run(tmp_path, [[group_of(row, 0, 1, completion="x" * 20_000) for row in range(100)]])
    tracemalloc.start()
    found = scan(RunDirectory(run).rollouts_files(), PassRule())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found.samples) == 200 and peak < 1_000_000 < (run / "rollouts/step-000001.jsonl").stat().st_size / 4


PARTS = [
    Grade(2.5, {"right": 2, "form": 0.5}),
    Grade(0.5, {"right": 0, "form": 0.5}),
    Grade(0, {"right": 0, "form": 0}),
]


@pytest.mark.parametrize(
    ("grades", "overrides", "solved", "unsolved", "is_definite"),
    [
        (PARTS, ["environment.correct=right"], None, [1, 2], True),
        (PARTS, [], None, [2], False),
        (PARTS, [], "right", [1, 2], True),
        (PARTS, ["environment.correct=form"], 2.5, [1, 2], True),
        ([Grade(0.1, logged={"acc": 1}), Grade(0.9, logged={"acc": 0})], [], None, [1], True),
        ([Grade(-0.2), Grade(-3)], [], None, [0, 1], False),
        ([Grade(1), Grade(error="broke"), Grade(applies=False), Grade(0)], [], None, [3], True),
    ],
)
def test_what_counts_as_solved(tmp_path, grades, overrides, solved, unsolved, is_definite):
    reward = ["environment.type=python", "environment.function=reward.py:score"]
    run = write_run(tmp_path, [[group_of(row, x) for row, x in enumerate(grades)]], *reward, *overrides)
    split = training(run, solved=solved)
    assert (unsolved_rows(split), split["is_definite"]) == (unsolved, is_definite)
    assert split["unsolved"]["never_graded"] == sum(not grade.is_graded for grade in grades)


def test_a_prompt_to_which_the_deciding_reward_does_not_apply_is_not_called_unsolved(tmp_path):
    rewards = "rewards=[{name: right, function: 'reward.py:right'}, {name: form, function: 'reward.py:form'}]"
    steps = [[group_of(0, PARTS[1]), group_of(1, Grade(0.5, {"form": 0.5}))]]
    split = training(write_run(tmp_path, steps, f"environment.{rewards}"), solved="right")
    assert (unsolved_rows(split), split["unsolved"]["never_graded"]) == ([0], 1)


def test_a_pass_under_an_earlier_reward_or_in_a_repeated_row_counts(tmp_path):
    twin = group_of(1, PARTS[0])
    steps = [[group_of(0, 1)], [*(group_of(row, PARTS[1]) for row in range(3)), twin]]
    steps[1][-1] = replace(twin, prompt=replace(twin.prompt, row_index=7))
    reward = "environment.type=python", "environment.function=reward.py:score", "environment.correct=right"
    assert unsolved_rows(training(write_run(tmp_path, steps, *reward, reward_from=(1, 2)))) == [2]


def test_samples_that_are_not_stored_are_declared(tmp_path):
    steps = [[group_of(0, 0, 0), group_of(1, 0, 1)]] * 4
    run = write_run(tmp_path / "pruned", steps)
    for step in (1, 2):
        RunDirectory(run).rollouts_file(step).unlink()
    with RunDirectory(run).rollouts_file(3).open("ab") as file:
        file.write(b'[1]\n{"id": "x"}\n\xff\n{"prompt_length": 2, "token_ids": [1, ')
    split = training(run)
    assert split["gaps"] == ["The samples of steps 1 to 2 are no longer stored.", "Damaged lines could not be read: 4."]
    assert split["samples"] == 8
    dynamic = {"train/generated_samples": 10, "train/kept_groups": 2}
    assert "dropped 24 samples" in training(write_run(tmp_path / "dapo", steps, metrics=lambda _: dynamic))["gaps"][0]
    run = write_run(tmp_path / "short", steps, metrics=lambda step: {"train/generated_samples": 4 + (step == 3)})
    assert "step 3" in training(run)["gaps"][0]


def test_lines_in_another_order_or_with_ids_in_their_text_give_the_same_figures(tmp_path):
    decoy = '"prompt_length": 0, "token_ids": [1, 2]'
    grade = Grade(1, remarks={"note": decoy})
    run = write_run(tmp_path, [[group_of(0, grade, 0, completion=decoy, length=5)]])
    expected, file = training(run), run / "rollouts/step-000001.jsonl"
    assert expected["lengths"]["shortest"] == 5
    rewrite(file, lambda row: {"nested": json.loads(f"{{{decoy}}}")} | row)
    assert training(run) == expected
    rewrite(file, lambda row: dict(sorted(row.items())) | {"nested": None})
    assert training(run) == expected


def test_samples_outside_the_loss_are_not_shown_as_trained(tmp_path):
    groups = [group_of(0, 1, 0), group_of(1, Grade(error="broke"), weight=0.0), group_of(2, 1, 0, weight=0.0)]
    shown = training(write_run(tmp_path, [groups]))["browser"]["groups"]
    assert [group["samples"][0].get("untrained") for group in shown] == [None, "not graded", "masked"]
    assert [sample["advantage"] for sample in shown[0]["samples"]] == [0.5, -0.5]


def test_an_episode_has_its_turns_calls_and_results(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        {"role": "user", "content": [{"type": "image", "sha256": "0"}, {"type": "text", "text": "Add."}]},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": "2"},
        {"type": "function_call", "name": "sub", "arguments": "{}"},
        {"type": "function_call_output", "output": "0"},
    ]
    run = write_run(tmp_path, [[group_of(0, 1, episode=EpisodeRecord(messages, turns=2)), group_of(1, 1)]])
    (group,) = training(run, match="sub(")["browser"]["groups"]
    assert [(turn["role"], turn["parts"]) for turn in group["samples"][0]["turns"]] == [
        ("user", [["text", "[image]"], ["text", "Add."]]),
        ("assistant", [["reasoning", "Hm."], ["call", 'add({"a": 1})']]),
        ("tool", [["text", "2"]]),
        ("assistant", [["call", "sub({})"]]),
        ("tool", [["text", "0"]]),
    ]


def test_tokens_spell_the_text_though_characters_span_several():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    speller, ids = Speller(tokenizer.to_str()), tokenizer.encode("Q: a 中\U0001f600").ids
    row = {"token_ids": [*ids, 999], "prompt_length": 2}
    assert speller.spans(row) == [{"given": "Q:"}, {"sampled": [" ", "a", " ", "中", "\U0001f600", "<token 999>"]}]
    row = {"token_ids": ids[:5], "prompt_length": 1, "trained_spans": [[1, 2], [4, 5]], "restarts": [3]}
    middle = [{"given": " "}, {"restart": True}, {"given": "a"}]
    assert speller.spans(row) == [{"given": "Q"}, {"sampled": [":"]}, *middle, {"sampled": [" "]}]
    assert 5 in speller.spans({"token_ids": ids[:1] * (LONGEST_SPAN + 5), "prompt_length": 0})[0]["sampled"]


def test_a_folder_of_the_releases_runs_needs_neither_weights_nor_inputs(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "all", ignore=shutil.ignore_patterns("*.safetensors", "inputs"))
    data = data_of(pipelines.report(tmp_path / "all", output=tmp_path / "page.html"))
    runs = {run["name"]: run for run in data["runs"]}
    assert set(runs) == set(RUNS) and runs["grpo-killed"]["state"] == "stopped"
    assert dict(data["differing"])["algorithm.type"] == [run["algorithm"] for run in data["runs"]]
    assert runs["dpo-lora"]["splits"] == {} and "validation/accuracy" in runs["dpo-lora"]["curves"]
    assert "validation/accuracy" not in runs["ppo"]["curves"]  # It is only a mean reward.
    assert "forked from ppo after step 3" in runs["fork"]["history"][0]
    assert not any(split["gaps"] for run in runs.values() for split in run["splits"].values())
    first = runs["episodes"]["splits"]["training"]["browser"]["groups"][0]["samples"][0]
    assert [span["sampled"] for span in first["spans"] if "sampled" in span] == [list("bvd"), list("\ntw")]


def test_another_models_tokenizer_is_not_used(tmp_path):
    run, _ = copy_run("ppo", tmp_path)
    assert training(run)["has_tokens"]
    rewrite(run / "rollouts/step-000001.jsonl", lambda row: row | {"completion": "other"})
    for step in (2, 3, 4):
        RunDirectory(run).rollouts_file(step).unlink()
    assert not training(run)["has_tokens"]


def test_any_text_stays_data_and_secrets_are_masked(tmp_path):
    grade = Grade(error=HOSTILE), Grade(1e30, {HOSTILE: float("nan")}), Grade(-1e30)
    steps = [[group_of(0, *grade, text=HOSTILE, completion=HOSTILE)]]
    run = write_run(tmp_path / "<b>", steps, f"logging.wandb_notes=hf_{'a' * 34}")
    page = pipelines.report(run, output=tmp_path / "page.html")
    (group,) = data_of(page)["runs"][0]["splits"]["training"]["browser"]["groups"]
    assert group["text"] == group["samples"][0]["text"] == group["samples"][0]["error"] == HOSTILE
    text = page.read_text()
    assert text.count("<script") == text.count("</script") == 2 and "<b>" not in text and "hf_a" not in text
    assert "default-src 'none'" in text and not re.search("unsafe-|https?://(?!www.w3.org/2000/svg)", text)


def test_an_option_that_is_named_like_a_secret_is_masked(tmp_path):
    def page(name, *environments):
        runs = [write_run(tmp_path / f"{name}{n}", [], f"environment={x}") for n, x in enumerate(environments)]
        return pipelines.report(*runs, output=tmp_path / "page.html").read_text()

    first, second = (f"{{function: 'm:f', options: {{token: sesame{n}, tag: shown}}}}" for n in (1, 2))
    for text in (page("single", first), page("differing", first, second), page("list", f"{{rewards: [{first}]}}")):
        assert "sesame" not in text and re.search(r"tag\W+shown", text)
    table = str(pipelines.status(tmp_path / "differing0", tmp_path / "differing1"))
    assert "options.token" in table and "sesame" not in table


def test_a_damaged_run_is_named_and_does_not_hide_the_others(tmp_path):
    sound, damaged = (write_run(tmp_path / "sweep" / name, []) for name in ("sound", "damaged"))
    (damaged / "recipe.yaml").unlink()
    data = data_of(pipelines.report(sound.parent, output=tmp_path / "page.html"))
    assert [run["name"] for run in data["runs"]] == ["sound"] and "damaged is left out" in data["unreadable"][0]
    with pytest.raises(InputError, match="missing or damaged"):
        pipelines.report(damaged, output=tmp_path / "page.html")


def test_a_collapse_is_among_the_findings(tmp_path):
    run = write_collapsed_run(tmp_path / "run")
    (shown,) = data_of(pipelines.report(run, output=tmp_path / "page.html"))["runs"]
    assert any(found["title"] == "Collapse" and "1.8" in found["message"] for found in shown["findings"])


def test_running_failed_and_empty_runs(tmp_path):
    running, failed = (RunDirectory(write_run(tmp_path / name, [])) for name in ("running", "failed"))
    failed.update_state(error="It broke.")
    with running.owned():
        runs = data_of(pipelines.report(running.path, failed.path, output=tmp_path / "page.html"))["runs"]
    assert [(run["state"], run["error"]) for run in runs] == [("running", None), ("failed", "It broke.")]


def test_bad_input_is_refused_and_only_a_report_is_replaced(tmp_path):
    run, page = write_run(tmp_path / "run", [[group_of(0, 1)]]), tmp_path / "page.html"
    for options, message in [
        ({"solved": "rihgt"}, "no sample .* named rihgt"),
        ({"solved": float("nan")}, "finite"),
        ({"output": run / "metrics.jsonl"}, "among the files of the run"),
    ]:
        with pytest.raises(InputError, match=message):
            pipelines.report(run, **{"output": page} | options)
    with pytest.raises(InputError, match="absent"):
        pipelines.report(tmp_path / "absent", output=page)
    assert not page.exists()
    assert pipelines.report(run, output=page) == pipelines.report(run, output=page) == page
    (run / "report.html").write_text("<p>Mine")
    with pytest.raises(InputError, match="exists already"):
        pipelines.report(run, output=run / "report.html")
    leave_report(RunDirectory(run), (notes := []).append)
    assert "page was not written" in notes[0] and (run / "report.html").read_text() == "<p>Mine"
