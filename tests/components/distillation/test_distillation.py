"""Teachers and their losses, against plain transformers and whole distributions in float64."""

import json
import os
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pawl import pipelines
from pawl.components.core.handles import Batch
from pawl.components.distillation.cache import AnswerCache
from pawl.components.distillation.projection import read_projection
from pawl.components.errors import DamagedError
from pawl.components.losses.top_k import TOP_IDS, top_k_divergences, with_remainder
from pawl.components.models import token_outputs
from pawl.components.models.language_model import LanguageModel
from pawl.components.packing.microbatches import Packing, lay_out
from pawl.components.recipe.load import load_recipe
from pawl.components.records import ADVANTAGES, OLD_LOGPROBS, Annotation, Grade, Group, Sampling, samples_of
from pawl.components.runs.backends import build_trainer
from pawl.components.runs.inputs import open_inputs
from pawl.components.storage.journal import Journal
from tests.plain_loop import plain_steps
from tests.reference import plain_logprobs, uneven_samples
from tests.teachers import CPU, OTHER_TEMPLATE, LocalTeachers, save_model, trained_tokenizer
from tests.tiny import EOS, VOCAB_SIZE, tiny_tokenizer, write_rows

ANSWERS = ["the cats sat", "2019 said 17", "down", "17  cats\n\nsat down 2019"]


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """Random models, sharp enough to differ. The teachers have padded vocabularies and families of their own."""
    folder = tmp_path_factory.mktemp("teachers")
    save_model(folder / "student", tiny_tokenizer())
    save_model(folder / "same", tiny_tokenizer(), 1, family="gemma2", vocab_size=VOCAB_SIZE + 3)
    save_model(folder / "second", tiny_tokenizer(), 2, family="granite")
    save_model(folder / "foreign", trained_tokenizer("bytes", OTHER_TEMPLATE), 3, family="gpt2", vocab_size=400)
    pipelines.build_projection(folder / "student", folder / "foreign", folder / "matrix")
    write_rows(folder / "rows.jsonl", [{"prompt": f"copy {n}", "completion": x} for n, x in enumerate(ANSWERS)])
    return folder


@pytest.fixture
def opened(place, tmp_path):
    def opened(algorithm, *overrides):
        algorithm = json.loads(json.dumps(algorithm).replace("@", f"{place}/"))
        is_offline = algorithm["type"] in ("xtoken", "off_policy_distillation")
        recipe = {
            "model": {"name": str(place / "student"), "precision": "float32"},
            "data": {"train": str(place / "rows.jsonl")},
        }
        recipe["algorithm"] = ({"cache": str(tmp_path / "cache")} if is_offline else {}) | algorithm
        return open_inputs(load_recipe(recipe, overrides))

    return opened


@cache
def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").double().requires_grad_(False)


def logits_of(module, token_ids, mask):
    return module(input_ids=torch.tensor(np.array(token_ids))[None].long()).logits[0, np.flatnonzero(mask) - 1].double()


def kl(first, second):
    return (first * (first.log() - second.log())).sum(-1)


def loss_and_gradient(inputs, groups, budget=4096, device=CPU):
    staff = LocalTeachers(inputs, device)
    samples, loss = {x.id: x for x in samples_of(staff.teach(groups))}, staff.algorithm.loss
    trainer, layout = (
        build_trainer(inputs.recipe, inputs.model.files, device),
        lay_out([*samples.values()], loss, Packing(budget), 1),
    )
    microbatches = [[samples[id] for id in ids] for ids in layout.microbatches[0]]
    tally = trainer.accumulate(microbatches, loss, layout.totals, Sampling(), ["policy"])
    return tally, torch.cat([x.grad.flatten() for x in trainer.model.module.parameters()]).cpu().double()


def assert_matches(got, student, expected):
    gradient = torch.cat([x.flatten() for x in torch.autograd.grad(expected, [*student.parameters()])])
    assert got[0].loss == pytest.approx(expected.item(), rel=1e-4)
    torch.testing.assert_close(got[1], gradient, atol=2e-5 * gradient.abs().max().item(), rtol=1e-3)


@pytest.fixture
def student(place):
    return AutoModelForCausalLM.from_pretrained(place / "student").double()


@pytest.fixture
def small_blocks(monkeypatch):
    """Returns the rows of each set of logits that a model makes."""
    monkeypatch.setattr(token_outputs, "LOGITS_PER_CHUNK", dict.fromkeys(("cpu", "cuda"), 4 * 400 * 3))
    rows, original = [], LanguageModel.logits
    monkeypatch.setattr(LanguageModel, "logits", lambda self, x: rows.append(len(x)) or original(self, x))
    return rows


def uneven_groups(inputs):
    prompt, samples = inputs.train.draw([0])[0], uneven_samples()
    return [Group(replace(prompt, draw=n), tuple(x for x in samples if x.group_id == n)) for n in range(3)]


@pytest.mark.parametrize(("direction", "top_k"), [("forward", 5), ("reverse", 5), ("mixed", 1), ("mixed", 1000)])
def test_top_k_with_the_true_remainder(opened, place, student, small_blocks, device, direction, top_k):
    divergence = {"direction": direction, "top_k": top_k, "temperature": 1.5}
    inputs = opened({"type": "off_policy_distillation", "teachers": "@same", "divergence": divergence})
    groups, terms, share = uneven_groups(inputs), [], {"forward": 1, "reverse": 0, "mixed": 0.5}[direction]
    for x in samples_of(groups):
        p, q = ((logits_of(m, x.token_ids, x.loss_mask) / 1.5).softmax(-1) for m in (plain(place / "same"), student))
        ids = p[:, :VOCAB_SIZE].topk(min(top_k, VOCAB_SIZE)).indices
        p, q = (torch.cat([x.gather(1, ids), x.scatter(1, ids, 0).sum(1, keepdim=True) + 1e-300], 1) for x in (p, q))
        # With every token compared, the remainder is the teacher's padding, to which the student can give nothing.
        if top_k > VOCAB_SIZE:
            p, q = p[:, :-1], q[:, :-1]
        surprise = -plain_logprobs(student, x.token_ids, x.loss_mask, Sampling())
        terms.append((share * kl(p, q) + (1 - share) * kl(q, p)) * 1.5**2 + 0.1 * surprise)
    got = loss_and_gradient(inputs, groups, 128, device)
    assert_matches(got, student, torch.cat(terms).mean())
    assert max(small_blocks) <= 27 < max(x.num_trained for x in samples_of(groups))


def test_the_remainder_of_a_sure_student_is_not_lost_to_rounding():
    logits, ids = torch.tensor([[30.0, 0.0, 0.0]], requires_grad=True), torch.tensor([[0]])
    teacher = with_remainder(torch.tensor([[0.5, 0.25, 0.25]]).log(), ids)
    forward = top_k_divergences(logits, ids, teacher, "bucket")[0, 0]
    assert forward.item() == pytest.approx(15 - 1.5 * np.log(2))
    assert torch.autograd.grad(forward, logits)[0][0].tolist() == pytest.approx([0.5, -0.25, -0.25])


def foreign_view(place, row):
    """The foreign teacher's logits and ids for a row's answer and its end, and the characters before each."""
    tokenizer = AutoTokenizer.from_pretrained(place / "foreign")
    prompt = tokenizer.encode(f"user said\n{row['prompt']}<|system|>\nassistant said\n")
    answer = tokenizer(row["completion"] + "<|system|>", return_offsets_mapping=True)
    ids = prompt + answer["input_ids"]
    logits = logits_of(plain(place / "foreign"), ids, np.arange(len(ids)) >= len(prompt))
    return logits, answer["input_ids"], [start for start, _ in answer["offset_mapping"]]


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_the_boundary_loss_across_tokenizers(opened, place, student, small_blocks, device, direction):
    teacher, matrix = {"name": "@foreign", "projection": "@matrix", "weight": 2}, read_projection(place / "matrix")
    inputs = opened({"type": "xtoken", "teachers": teacher, "divergence": {"direction": direction}})
    dense = torch.zeros(VOCAB_SIZE, 400).scatter_add(
        1, torch.tensor(matrix.indices).long().clamp(0), torch.tensor(matrix.weights)
    )
    groups, terms, surprises, reached = inputs.train.examples(range(4)), [], [], dense.sum(0) > 0
    for group in groups:
        (x,), (theirs, _, starts) = group.samples, foreign_view(place, group.prompt.row)
        # The student has a token for each character, so the teacher's tokens are the chunks.
        q = (logits_of(student, x.token_ids, x.loss_mask)[starts].softmax(-1) @ dense.double())[:, reached]
        p = theirs.softmax(-1)[:, reached]
        mass, p = p.sum(1), p / p.sum(1, keepdim=True)
        terms.append(mass * (kl(p, q) if direction == "forward" else kl(q / q.sum(1, keepdim=True), p)))
        surprises.append(-plain_logprobs(student, x.token_ids, x.loss_mask, Sampling()))
    assert len(torch.cat(terms)) < len(torch.cat(surprises)) / 2
    got = loss_and_gradient(inputs, groups, device=device)
    assert_matches(got, student, 2 * torch.cat(terms).mean() + torch.cat(surprises).mean())


@pytest.mark.parametrize(
    "way",
    [
        {},
        {"combine": "mean_logits"},
        {"combine": "best"},
        {"balance": True},
        {"scale_by_vocabulary": True},
        {"divergence": {"method": "projected", "vocab_top_k": 7}},
        *({"weigh_by": name, "sharpness": 3} for name in ("ce", "entropy", "max_prob")),
    ],
    ids=str,
)
def test_several_teachers_are_combined(opened, place, student, way):
    weights = [1, 1] if "weigh_by" in way or way.get("combine") == "best" else [3, 1]
    teachers = [
        {"name": f"@{name}", "weight": weight} for name, weight in zip(("same", "second"), weights, strict=True)
    ]
    inputs, terms = opened({"type": "xtoken", "teachers": teachers, "ce_coef": 0.5} | way), []
    for x in samples_of(groups := inputs.train.examples(range(4))):
        own = logits_of(student, x.token_ids, x.loss_mask)
        whole = [logits_of(plain(place / name), x.token_ids, x.loss_mask) for name in ("same", "second")]
        theirs, factors = [logits[:, :VOCAB_SIZE] for logits in whole], torch.tensor(weights).double()
        logprobs, targets = [x.log_softmax(-1) for x in whole], torch.tensor(x.token_ids[x.loss_mask]).long()[:, None]
        scores = {
            "ce": torch.stack([x.gather(1, targets).mean() for x in logprobs]),
            "entropy": torch.stack([(x.exp() * x).sum(1).mean() for x in logprobs]),
            "max_prob": torch.stack([x.exp().amax(1).mean() for x in logprobs]),
        }
        if way.get("combine") == "mean_logits":
            theirs, factors = [(3 * theirs[0] + theirs[1]) / 4], [1]
        elif way.get("combine") == "best":
            factors = scores["ce"] == scores["ce"].max()
        elif "weigh_by" in way:
            factors = (3 * scores[way["weigh_by"]]).softmax(0)
        elif "scale_by_vocabulary" in way:
            factors[0] *= np.log(VOCAB_SIZE + 3) / np.log(VOCAB_SIZE)
        columns = [x.amax(0).topk(7 if "divergence" in way else VOCAB_SIZE).indices for x in theirs]
        parts = [kl(x[:, some].softmax(-1), own[:, some].softmax(-1)) for x, some in zip(theirs, columns, strict=True)]
        divergence = sum(factor * part for factor, part in zip(factors, parts, strict=True))
        surprise = -own.log_softmax(-1).gather(1, targets)[:, 0]
        terms.append(
            0.5 * surprise + divergence * ((surprise.mean() / divergence.mean()).item() if "balance" in way else 1)
        )
    assert_matches(loss_and_gradient(inputs, groups), student, torch.cat(terms).mean())


@pytest.mark.parametrize("method", ["boundary", "projected", "gold", "gold_relaxed"])
def test_microbatches_blocks_and_the_way_of_aligning_change_nothing(opened, monkeypatch, method):
    teachers = [{"name": "@foreign", "projection": "@matrix"}, "@same"]
    algorithm = {"type": "xtoken", "teachers": teachers, "balance": True, "weigh_by": "entropy"}
    inputs = opened(algorithm | {"divergence": {"method": method}})
    whole = loss_and_gradient(inputs, groups := inputs.train.examples(range(4)))
    monkeypatch.setattr(token_outputs, "LOGITS_PER_CHUNK", {"cpu": 1})
    parts = loss_and_gradient(inputs, groups, budget=8)
    assert parts[0].metrics() == pytest.approx(whole[0].metrics(), rel=1e-4)
    torch.testing.assert_close(parts[1], whole[1], atol=1e-4 * whole[1].abs().max().item(), rtol=1e-3)
    # Without spaces, whose marks only one of these tokenizers has, NeMo RL's way finds the same chunks.
    nemo = opened(algorithm | {"divergence": {"method": method}, "alignment": "nemo"})
    assert loss_and_gradient(nemo, groups[2:3])[0].loss == pytest.approx(loss_and_gradient(inputs, groups[2:3])[0].loss)


def test_each_way_of_reading_and_aligning_changes_the_loss(opened, place, tmp_path):
    """This teacher's tokenizer runs spaces together, and is kept apart from its weights."""
    lossy = trained_tokenizer("lossy", OTHER_TEMPLATE.replace("said", "{{ verb or 'said' }}"))
    lossy.save_pretrained(tmp_path / "tokenizer")
    pipelines.build_projection(place / "student", tmp_path / "tokenizer", tmp_path / "matrix")
    teacher = {"name": "@foreign", "tokenizer": str(tmp_path / "tokenizer"), "projection": str(tmp_path / "matrix")}
    ways = [[], ["alignment=nemo"], ["exact_chunks_only=true"], ["teachers.method=gold"]]
    ways += [["teachers.chat_template=none"], ["teachers.chat_template_kwargs={verb: sat}"]]
    runs = [opened({"type": "xtoken", "teachers": teacher}, *(f"algorithm.{x}" for x in way)) for way in ways]
    assert len({loss_and_gradient(x, x.train.examples([3]))[0].loss for x in runs}) == len(ways)


def advantages(inputs, groups, student):
    staff, samples = LocalTeachers(inputs), []
    for index, x in enumerate(samples_of(staff.teach(groups))):
        old = torch.cat(
            [plain_logprobs(student, c.token_ids, c.loss_mask, staff.algorithm.sampling) for c in x.contexts()]
        )
        samples.append(x.annotated(Annotation({OLD_LOGPROBS: x.spread(old.detach().numpy())}, Grade(index % 2))))
    notes = staff.algorithm.estimator(samples, CPU).notes
    return [(x, notes[x.id].columns[ADVANTAGES][x.loss_mask], x.columns[OLD_LOGPROBS][x.loss_mask]) for x in samples]


def test_opd_takes_each_dataset_s_teacher_through_turns_and_contexts_and_adds_the_reward(opened, place, student):
    teachers = [{"name": "@same", "datasets": ["train.1"]}, "@second"]
    algorithm = {
        "type": "opd",
        "teachers": teachers,
        "reward_coef": 0.5,
        "advantage": {"baseline": "mean", "scale": "none"},
    }
    rows = str(place / "rows.jsonl")
    inputs = opened(
        algorithm,
        f"data.train=[{rows}, {rows}]",
        "rollout.temperature=0.7",
        "environment.type=math",
        "data.answer_key=completion",
    )
    groups = [replace(x, prompt=replace(x.prompt, source=f"train.{x.id % 2}")) for x in uneven_groups(inputs)]
    first, second, *others = groups[0].samples
    both = {name: np.append(getattr(first, name), getattr(second, name)) for name in ("token_ids", "loss_mask")}
    groups[0] = replace(
        groups[0], samples=(replace(first, **both, context_starts=((len(first.token_ids), 0),)), second, *others)
    )
    for x, got, old in advantages(inputs, groups, student):
        teacher = plain(place / ("same" if x.group_id == 1 else "second"))
        theirs = torch.cat([plain_logprobs(teacher, c.token_ids, c.loss_mask, Sampling(0.7)) for c in x.contexts()])
        np.testing.assert_allclose(got, theirs.numpy() - old + 0.5 * (x.grade.reward - 0.5), atol=1e-4)


def test_across_tokenizers_each_token_gets_its_chunk_s_gap(opened, place, student):
    groups = opened({"type": "sft"}).train.examples(range(4))
    found = advantages(opened({"type": "opd", "teachers": "@foreign"}), groups, student)
    for group, (_, got, old) in zip(groups, found, strict=True):
        logits, ids, starts = foreign_view(place, group.prompt.row)
        gaps = logits.log_softmax(-1)[range(len(ids)), ids].numpy() - np.add.reduceat(old, starts)
        np.testing.assert_allclose(got, np.repeat(gaps, np.diff([*starts, len(old)])), atol=1e-4)


def test_the_cache_serves_a_second_epoch_and_student_by_content_and_survives_damage(opened, place, tmp_path):
    def ask(rows, *overrides, teacher="@same"):
        inputs = opened({"type": "off_policy_distillation", "teachers": teacher}, *overrides)
        staff = LocalTeachers(inputs)
        samples, host = samples_of(staff.teach(inputs.train.examples(rows))), staff.hosts[0]
        return (
            [x.teacher_outputs["top_logprobs"].tobytes() for x in samples],
            host.counts["computed"],
            host._model is not None,
        )

    ask([1, 2])
    answers, computed, _ = ask(range(4))
    assert computed == len(ANSWERS[0] + ANSWERS[3]) + 2
    assert ask(range(4), f"algorithm.cache={tmp_path / 'new'}")[0] == answers  # To the bit, whatever was there before.
    copy = str(shutil.copytree(place / "same", tmp_path / "copy"))
    assert ask(range(4, 8), f"model.name={place / 'second'}", teacher=copy) == (answers, 0, False)
    for file in sorted((tmp_path / "cache").glob("*/*")):
        file.write_bytes(file.read_bytes()[:-4] + b"1234")
    assert ask(range(4))[:2] == (answers, sum(map(len, ANSWERS)) + 4)
    assert ask([0], "algorithm.divergence.top_k=3")[1] and ask([0], teacher="@second")[1]


def test_the_cache_keeps_to_its_size_and_forgets_only_its_own_old_files(tmp_path):
    answer, keys = {"x": np.zeros(100)}, [letter * 64 for letter in "abc"]
    cache = AnswerCache(tmp_path, 2500)
    for key in keys:
        cache.put(key, answer)
    assert [cache.get(key) is not None for key in keys] == [True, True, False]
    (tmp_path / "aa/notes").write_text("mine")
    for file in tmp_path.glob("aa/*"):
        os.utime(file, (0, 0))
    (cache := AnswerCache(tmp_path, 2500)).put(keys[2], answer)
    assert [cache.get(key) is not None for key in keys] == [False, True, True] and (tmp_path / "aa/notes").exists()
    (broken := AnswerCache(tmp_path / "aa/notes", 1e9)).put(keys[0], answer)
    assert broken.get(keys[0]) is None


def test_the_journal_reads_teaching_only_when_asked_and_finds_damage_to_it(opened, tmp_path):
    inputs, journal = opened({"type": "off_policy_distillation", "teachers": "@same"}), Journal(tmp_path / "journal")
    groups, batch = inputs.train.examples([0]), Batch(1, [0], (journal.entry(1, "load"), journal.entry(1, "logprob")))
    journal.write_group(batch.entries[0], groups[0])
    journal.write_annotations(batch.entries[1], groups, notes := LocalTeachers(inputs).hosts[0].annotate(groups))
    for entry in batch.entries:
        journal.finish(entry, replace(batch, entries=batch.entries[:1]))
    ids = notes["0-0"].teacher_outputs[TOP_IDS]
    assert not journal.read(batch)[0].samples[0].teacher_outputs
    np.testing.assert_array_equal(
        journal.read(batch, with_teacher_outputs=True)[0].samples[0].teacher_outputs[TOP_IDS], ids
    )
    (file,) = (journal.folder / batch.entries[1]).glob("group-*")
    file.write_bytes(file.read_bytes().replace(ids.tobytes(), bytes(ids.nbytes)))
    assert len(list(journal.find_errors(1))) == 1
    with pytest.raises(DamagedError):
        journal.read(batch, with_teacher_outputs=True)


def test_a_teacher_in_bfloat16_gives_nearly_the_same_loss(opened, device):
    teachers = ({"name": "@foreign", "projection": "@matrix", "precision": x} for x in ("float32", "bfloat16"))
    both = [opened({"type": "xtoken", "teachers": teacher, "ce_coef": 0}) for teacher in teachers]
    exact, rough = (loss_and_gradient(x, x.train.examples(range(4)), device=device)[0].loss for x in both)
    assert rough == pytest.approx(exact, rel=0.02) and rough != exact


def test_whitening_leaves_the_tokens_that_no_teacher_scored_at_zero(opened, student):
    groups = opened({"type": "sft"}).train.examples(range(2))
    groups = [
        Group(x.prompt, (replace(y, loss_mask=y.loss_mask & (y.token_ids != EOS), finish_reason="length"),))
        for x in groups
        for y in x.samples
    ]
    found = advantages(opened({"type": "opd", "teachers": "@foreign", "advantage": {"whiten": True}}), groups, student)
    values = np.concatenate([got for _, got, _ in found])
    assert all(got[-1] == 0 for _, got, _ in found)
    assert (values[values != 0].mean(), values[values != 0].var()) == pytest.approx((0, 1), abs=1e-5)


def test_a_student_learns_two_tasks_from_two_teachers(school):
    recipe, teachers = school
    routed = [{"name": teachers["copy"], "datasets": ["train.0", "validation.0"]}, teachers["next"]]
    recipe = recipe | {
        "algorithm": {"type": "distillation", "teachers": routed},
        "environment": {"type": "python", "function": f"{teachers['copy']}/../reward.py:score"},
        "rollout": {"prompts_per_step": 20, "samples_per_prompt": 2, "max_new_tokens": 2},
    }
    steps = [
        np.mean([x.grade.reward for x in samples])
        for samples, *_ in plain_steps(load_recipe(recipe, ["train.steps=50"]))
    ]
    assert np.mean(steps[:5]) < 0.1 and np.mean(steps[-5:]) > 0.65  # One task alone gives a half.


def _sharded_answers(recipe, rank_rows):
    import torch.distributed as dist

    inputs = open_inputs(recipe)
    staff = LocalTeachers(inputs)
    assert staff.hosts[0].any_rank_has_work(dist.get_rank() == 0) and not staff.hosts[0].any_rank_has_work(False)
    taught = samples_of(staff.teach(inputs.train.examples(rank_rows[dist.get_rank()])))
    return [x.teacher_outputs for x in taught], staff.hosts[0].head().weight.numpy()


@pytest.mark.parallel
@pytest.mark.parametrize("kind", ["xtoken", "off_policy_distillation"])
def test_a_sharded_teacher_answers_as_a_whole_one_with_a_rank_that_has_nothing_to_do(opened, ranks, kind):
    inputs = opened({"type": kind, "teachers": {"name": "@same", "shard": True}, "cache": None, "cache_gb": 0})
    (answers, head), (nothing, _) = ranks(2).run(_sharded_answers, inputs.recipe, [[0, 1, 3], []])
    staff = LocalTeachers(inputs)
    expected = [x.teacher_outputs for x in samples_of(staff.teach(inputs.train.examples([0, 1, 3])))]
    torch.testing.assert_close((answers, head, nothing), (expected, staff.hosts[0].head().weight.numpy(), []))
