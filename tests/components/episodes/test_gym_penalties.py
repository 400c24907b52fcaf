"""NeMo RL's penalties for the answers of NeMo Gym's agents, and how they reach the advantages."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pawl.components.advantages.estimate import Estimator
from pawl.components.config.algorithms import AdvantageSettings
from pawl.components.config.episodes import GymPenalties, LowEffortSettings
from pawl.components.episodes.gym_penalties import faults_of, forfeits_reward, turn_advantage, with_brevity_reward
from pawl.components.episodes.turns import Turn
from pawl.components.records import ADVANTAGES, MASKED_BY_ENVIRONMENT, TURN_PENALTIES
from tests.reference import graded_samples

CALL = {"type": "function_call", "name": "f", "arguments": "<tool_call>"}


def answer(text):
    return {"type": "message", "content": [{"text": text}]}


def thought(text):
    return {"type": "reasoning", "summary": [{"text": text}]}


def turn(prompt, said):
    return Turn(list(prompt.encode()), list(said.encode()), [])


@pytest.mark.parametrize(
    ("item", "advantage"),
    [
        (answer("fine"), 0),
        (CALL, 0),
        (answer("</tool_call>"), -5),
        (thought("<function_call>"), -5),
        (answer("</think>"), -3),
        (thought("<think>"), 0),
        (thought("<think><think>"), -3),
        (answer("<think><tool_call>"), -5),
    ],
)
def test_a_turn_is_judged_by_its_last_item(item, advantage):
    settings = GymPenalties(invalid_tool_call=-5, malformed_thinking=-3)
    assert turn_advantage(faults_of(item, settings), settings) == advantage


@pytest.mark.parametrize(
    ("fault", "outputs", "turns", "forfeits"),
    [
        ("repeated_reasoning", [thought(" a"), answer("a\n")], [], True),
        ("repeated_reasoning", [thought("a"), answer("b")], [], False),
        ("empty_answer", [answer("a"), answer(" ")], [], True),
        ("empty_answer", [thought("a")], [], True),
        ("empty_answer", [thought("a"), CALL], [], False),
        ("malformed_thinking", [], [turn("<think>", "a</think>"), turn("<think>a</think>b<think>", "</think>")], False),
        ("malformed_thinking", [], [turn("<think>", "a")], True),
        ("malformed_thinking", [], [turn("<think></think>", "</think>")], True),
        ("malformed_thinking", [], [turn("", "<think></think>")], True),
    ],
)
def test_some_faults_cost_the_reward(fault, outputs, turns, forfeits):
    settings = GymPenalties(zero_reward=(fault,))
    assert forfeits_reward(outputs, turns, [], settings, lambda ids: bytes(ids).decode()) == forfeits


def test_an_unwanted_token_costs_the_reward_only_if_it_was_sampled():
    settings = GymPenalties(unwanted_token_ids=(ord("a"),))
    assert [forfeits_reward([], [x], [], settings, str) for x in (turn("a", "b"), turn("b", "a"))] == [False, True]


def test_brevity_counts_only_in_rows_that_ask_for_it():
    settings = LowEffortSettings(marker="brief", tokens=4, bonus=0.5, penalty=3)
    asked = [{"role": "user", "content": "be brief"}]
    assert [with_brevity_reward(2, asked, turn("", "a" * n), settings) for n in (2, 4, 8)] == [2.5, 2, 0.5]
    assert with_brevity_reward(2, [*asked, {"role": "user", "content": "a"}], turn("", "a"), settings) == 2


def test_a_penalty_replaces_its_turn_s_advantages_and_a_flag_masks_only_the_loss():
    estimate = Estimator(AdvantageSettings(clip=(-4, 4)))
    first, second, *others = samples = graded_samples()
    usual = estimate(samples, torch.device("cpu")).notes
    penalties = np.zeros(len(first.token_ids), np.float32)
    penalties[-1] = -5
    first = replace(first, columns=first.columns | {TURN_PENALTIES: penalties})
    second = replace(second, grade=replace(second.grade, logged={MASKED_BY_ENVIRONMENT: 1.0}))
    notes = estimate([first, second, *others], torch.device("cpu")).notes
    assert [note.weight for note in notes.values()] == [1, 0, *[1] * len(others)]
    usual[first.id].columns[ADVANTAGES][-1] = -4
    for id, note in notes.items():
        np.testing.assert_array_equal(note.columns[ADVANTAGES], usual[id].columns[ADVANTAGES])
