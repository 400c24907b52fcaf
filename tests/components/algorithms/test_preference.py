"""KTO, ORPO and SimPO give the values of TRL's trainers, however their samples are divided."""

import math

import pytest
import torch
from safetensors.torch import load_file

from pawl.components.algorithms.base import build_algorithm
from pawl.components.algorithms.offline import prepared_groups
from pawl.components.errors import InputError
from pawl.components.losses.reference_free import log_odds
from pawl.components.losses.unpaired import with_margin
from pawl.components.packing.microbatches import Packing, lay_out, pack_samples
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.logged_metrics import logged_metrics
from pawl.components.records import Annotation, samples_of
from pawl.components.runs.backends import build_trainer
from pawl.components.runs.held_out import compute_loss
from pawl.components.runs.inputs import open_inputs
from tests.tiny import write_rows
from tests.trl_cases import CASES, LR, expected_metrics, movement, recipe_of, save_model, trl_values

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def opened(model, tmp_path):
    def inputs(rows, *overrides, file="rows.jsonl"):
        path = tmp_path / file
        path.write_text(rows) if isinstance(rows, str) else write_rows(path, rows)
        raw = {"model": {"name": str(model)}, "data": {"train": str(path)}, "algorithm": {"type": "kto"}}
        return open_inputs(load_recipe(raw, overrides))

    return inputs


def groups_of(inputs, part=slice(None)):
    return list(prepared_groups(build_algorithm(inputs.recipe), inputs.train, range(len(inputs.train)), part=part))


def as_text(inputs, sample):
    """Return a sample's prompt and answer, without special tokens."""
    parts = sample.token_ids[~sample.loss_mask], sample.token_ids[sample.loss_mask]
    return tuple(inputs.tokenizer.decode(ids, skip_special_tokens=True) for ids in parts)


@pytest.mark.parametrize(("budget", "ranks"), [(4096, 1), (14, 3)], ids=["whole", "divided"])
@pytest.mark.parametrize("case", CASES)
def test_losses_metrics_and_gradients_are_those_of_trl(case, budget, ranks, model, tmp_path):
    recipe, packing = load_recipe(recipe_of(case, model, tmp_path)), Packing(budget)
    inputs, algorithm = open_inputs(recipe), build_algorithm(recipe)
    trainer = build_trainer(recipe, inputs.model.files, CPU)
    for expected in expected_metrics(case):
        samples = samples_of(groups_of(inputs))
        for name, query in algorithm.queries.items():
            found = trainer.logprobs(pack_samples([*filter(query.covers, samples)], packing), query)
            samples = [x.annotated(Annotation({name: found.get(x.id, x.spread(0))})) for x in samples]
        layout, by_id = lay_out(samples, algorithm.loss, packing, ranks), {x.id: x for x in samples}
        microbatches = [[by_id[id] for id in ids] for rank in layout.microbatches for ids in rank]
        assert (len(microbatches) > 1) == (ranks > 1)
        result = trainer.update(microbatches, algorithm.loss, layout.totals, algorithm.sampling, {"policy": LR})
        metrics = with_margin(result.tally.metrics()) | {"loss": result.tally.loss, "grad_norm": result.grad_norm}
        assert len(expected) >= 8
        assert {f"train/{name}" for name in metrics} <= logged_metrics(recipe)
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=2e-5)
    weights = {name: x for bucket in trainer.weight_buckets(1 << 20) for name, x in bucket.items()}
    moved, expected = movement(load_file(model / "model.safetensors"), weights), trl_values()["cases"][case]["movement"]
    assert moved == pytest.approx(expected, abs=1e-3 * max(map(abs, expected.values())))


def test_the_comparison_has_a_reference_point_above_zero():
    assert expected_metrics("kto-weighted")[-1]["kl"] > 0.1


@pytest.mark.parametrize("case", ["kto-weighted", "orpo", "simpo-options"])
def test_an_evaluation_gives_the_loss_and_metrics_of_trl(case, model, tmp_path):
    recipe, expected = load_recipe(recipe_of(case, model, tmp_path)), expected_metrics(case)[0]
    del expected["grad_norm"]
    metrics = compute_loss(open_inputs(recipe), recipe.model, CPU).metrics
    assert {name: metrics[f"validation/{name}"] for name in expected} == pytest.approx(expected, rel=1e-4, abs=2e-5)


def test_only_kto_holds_a_reference_model(model, tmp_path):
    models = {x: build_algorithm(load_recipe(recipe_of(x, model, tmp_path))).models for x in ("kto", "orpo", "simpo")}
    assert models == {"kto": {"policy", "reference"}, "orpo": set(), "simpo": set()}


def test_log_odds_are_exact_near_certainty_and_finite_at_it():
    values = [-800.0, -3.0, -1e-3, -1e-5]
    assert log_odds(torch.tensor(values, dtype=torch.float64)).tolist() == pytest.approx(
        [-800.0, *(math.log(math.exp(x) / (1 - math.exp(x))) for x in values[1:])], rel=1e-9
    )
    certain = torch.tensor([-1e-300, 0.0, 1e-7], dtype=torch.float64, requires_grad=True)
    log_odds(certain).sum().backward()
    assert log_odds(certain).tolist() == pytest.approx([math.log(1e6)] * 3)
    assert certain.grad.tolist() == pytest.approx([1e6] * 3, rel=1e-5)


def test_a_prompt_is_joined_with_the_answer_of_the_nearest_other_prompt_whatever_the_ranks(opened):
    rows = [{"prompt": p, "completion": c, "label": True} for p, c in ("a1", "b2", "b3", "c4")]
    inputs = opened(rows)
    whole = [as_text(inputs, group.samples[1]) for group in groups_of(inputs)]
    assert whole == [("a", "4"), ("b", "1"), ("b", "1"), ("c", "3")]
    assert [as_text(inputs, x.samples[1]) for x in groups_of(inputs, slice(1, None, 2))] == whole[1::2]
    assert [len(x.samples) for x in groups_of(opened(rows[1:3]))] == [1, 1]


def test_a_mismatched_sample_is_cut_to_the_context(opened):
    rows = [{"prompt": "a" * 9, "completion": "1", "label": 1}, {"prompt": "b", "completion": "2" * 9, "label": 0}]
    inputs = opened(rows, "model.max_length=16")
    assert as_text(inputs, groups_of(inputs)[0].samples[1]) == ("a" * 9, "222")


def test_pairs_and_conversations_mix_with_labelled_rows(opened):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "c3d4", strict=True)]
    rows = [{"prompt": "a", "chosen": "1", "rejected": "2"}, {"messages": turns, "kto_tag": False}]
    inputs = opened([*rows, {"prompt": "e", "completion": "", "label": False}])
    found = [(*as_text(inputs, x), x.grade.reward) for x in samples_of(groups_of(inputs)) if x.weight]
    assert found == [("a", "1", 1), ("a", "2", 0), ("c3d", "4", 0), ("e", "", 0)]


@pytest.mark.parametrize("labels", ["True False", "TRUE false", "1 0", "1.0 0.0", "1 -1", "yes No", "up down"])
def test_labels_are_read_as_a_csv_file_holds_them(opened, labels):
    good, bad = labels.split()
    inputs = opened(f"prompt,completion,Label\na,x,{good}\nb,y,{bad}\n", file="rows.csv")
    assert [group.samples[0].grade.reward for group in groups_of(inputs)] == [1, 0]


def test_the_column_of_labels_can_be_named(opened):
    rows = [{"prompt": "a", "completion": "x", "label": "maths", "vote": {"up": up}} for up in (False, True)]
    assert [x.samples[0].grade.reward for x in groups_of(opened(rows, "data.label_key=vote.up"))] == [0, 1]


@pytest.mark.parametrize(("answer", "overrides"), [("completion", ()), ("label", ("data.answer_key=label",))])
def test_a_named_column_may_have_the_usual_name_of_another(opened, answer, overrides):
    inputs = opened([{"prompt": "a", answer: "x", "target": False}], "data.label_key=target", *overrides)
    assert [(*as_text(inputs, x), x.grade.reward) for x in samples_of(groups_of(inputs))] == [("a", "x", 0)]


@pytest.mark.parametrize(
    ("row", "overrides", "message"),
    [
        ({"prompt": "b", "completion": "y"}, (), "line 2: no label column; name it with data.label_key"),
        ({"prompt": "b", "completion": "y", "label": None}, (), "line 2: 'label' must be true .* not None"),
        ({"prompt": "b", "completion": "y", "label": 0.7}, (), "line 2: 'label' must be true .* not 0.7"),
        ({"prompt": "b", "completion": "", "label": True}, (), "line 2: an answer is empty"),
        ({"text": "b y", "label": True}, (), "line 2: it is running text"),
        ({}, ("train.batch_size=1",), "train.batch_size is 1, but KTO joins"),
        ({}, ("algorithm.desirable_weight=0", "algorithm.undesirable_weight=0"), "nothing to learn"),
        ({}, ("algorithm.type=dpo", "data.label_key=up"), "data.label_key is for kto"),
        ({}, ("data.chosen_key=a", "data.label_key=up"), "cannot be combined with label_key"),
    ],
)
def test_what_kto_cannot_use_is_refused(opened, row, overrides, message):
    with pytest.raises(InputError, match=message):
        opened([{"prompt": "a", "completion": "x", "label": True}, row], *overrides)


def test_imbalance_gets_advice_that_ends_it(opened):
    def advice(desirable, *overrides):
        rows = [{"prompt": f"a {n}", "completion": "x", "label": n < desirable} for n in range(8)]
        return " ".join(opened(rows, *overrides).notes())

    assert "25% of the training answers are desirable" in advice(2)
    assert "desirable_weight to between 3 and 4, or algorithm.undesirable_weight to between 0.25 and 0.333" in advice(2)
    assert "Every training answer is desirable" in advice(8)
    assert advice(2, "algorithm.desirable_weight=3.5") == advice(2, "algorithm.undesirable_weight=0.3") == advice(4)
    assert "desirable" not in advice(4)
