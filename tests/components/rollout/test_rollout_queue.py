"""What a replica samples again after an interruption."""

import pytest

from pawl.components.core.handles import Batch
from pawl.components.engines.native.builtin import BuiltinEngine
from pawl.components.errors import WorkerLostError
from pawl.components.models.language_model import LanguageModel
from pawl.components.records import Prompt, RolloutSpec, Sampling, samples_of
from pawl.components.rollout.generation import Rollouts, roll_out
from pawl.components.rollout.queue import RolloutQueue
from pawl.components.storage.journal import Journal
from tests.tiny import tiny_module

PROMPTS = [Prompt(draw, draw, "", {}, (1, 7 + draw, 8)) for draw in range(4)]
SPEC = RolloutSpec(0, 4, 12, 100, Sampling(), tuple(range(8, 16)))
ENTRY = "step-000001/generate-0"


class Mortal(BuiltinEngine):
    def __init__(self, lives_for=None):
        super().__init__(LanguageModel(tiny_module()), str, 3)
        self.lives_for, self.given, self.finished = lives_for, 0, 0

    def submit(self, requests):
        self.given += len(requests)
        super().submit(requests)

    def step(self):
        if self.lives_for and self.finished >= self.lives_for:
            raise WorkerLostError
        self.finished += len(finished := super().step())
        return finished


def sample(journal, engine, resumes=True):
    queue = RolloutQueue(Rollouts(engine, str), journal, resumes)
    queue.add(ENTRY, PROMPTS, SPEC)
    assert queue.work(60).finished == [ENTRY]
    got, expected = journal.read(Batch(1, range(4), (ENTRY,))), roll_out(Mortal(), PROMPTS, SPEC, str)
    assert [(x.id, x.completion) for x in samples_of(got)] == [(x.id, x.completion) for x in samples_of(expected)]
    return engine.given


@pytest.mark.parametrize("resumes", [True, False])
def test_only_unfinished_requests_are_sent_again_unless_the_batches_must_repeat(tmp_path, resumes):
    journal, first = Journal(tmp_path), Mortal(lives_for=6)
    with pytest.raises(WorkerLostError):
        sample(journal, first, resumes)
    assert first.finished % SPEC.samples_per_prompt  # So a group is in pieces.
    assert sample(journal, Mortal(), resumes) == 16 - first.finished * resumes
    assert sample(journal, Mortal(), resumes) == 0


def test_a_damaged_group_of_an_unfinished_entry_is_sampled_again(tmp_path):
    sample(Journal(tmp_path), Mortal())
    (tmp_path / ENTRY / "group-000002.safetensors").write_bytes(b"torn")
    assert sample(Journal(tmp_path), Mortal()) == 4


def test_entries_finish_one_by_one_and_an_empty_share_at_once(tmp_path):
    queue = RolloutQueue(Rollouts(Mortal(), str), Journal(tmp_path), resumes=True)
    for entry, prompts in {"a/first": PROMPTS[:1], "a/empty": [], "a/last": PROMPTS[1:]}.items():
        queue.add(entry, prompts, SPEC)
    reports = [queue.work(60) for _ in range(3)]
    assert [(x.finished, x.is_busy) for x in reports] == [(["a/empty"], True), (["a/first"], True), (["a/last"], False)]
