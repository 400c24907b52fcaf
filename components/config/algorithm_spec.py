"""The facts about an algorithm that the rest of Pawl reads, so that no code has to test for an algorithm's name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# Presets that several algorithms share.
SUPERVISED_PRESET = {
    "train.batch_size": 32,
    "train.optimizer.lr": 1e-5,
    "checkpoint.metric": "validation/loss",
    "checkpoint.higher_is_better": False,
}
ON_POLICY_TEACHER_PRESET = {"environment.type": "none", "rollout.samples_per_prompt": 4}


@dataclass(frozen=True, kw_only=True)
class AlgorithmSpec:
    """What an algorithm needs from the data, the model and the workers. Read it as `recipe.algorithm.spec`."""

    # What a training row holds: a prompt to sample from, a conversation to imitate, a chosen and a rejected answer, or
    # an answer with a label. A labelled answer's sample has reward 1 if it is desirable, and a pair counts as two.
    row_kind: Literal["prompt", "demonstration", "pair", "labelled"]
    # With "score", the trained model is a sequence classifier with one label.
    model_head: Literal["language", "score"] = "language"
    # If true, the settings have a `critic` key.
    needs_critic: bool = False
    # What the teachers compute; the settings then have a `teachers` key. "logprobs" works across tokenizers, "top_k"
    # needs the student's tokenizer, and "hidden_states" needs a projection matrix for any other tokenizer.
    teacher_output: Literal["logprobs", "top_k", "hidden_states"] | None = None
    # For each `algorithm.type`, the defaults that replace the schema's, by dotted recipe key.
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # For an offline algorithm, the metrics of its loss that its `row_kind` does not imply, separated by spaces.
    metrics: str = ""
    # After step 0, a fork may change `algorithm.type` only between algorithms that name the same group.
    fork_group: str | None = None

    @property
    def on_policy(self) -> bool:
        """Whether the algorithm learns from the policy's own samples."""
        return self.row_kind == "prompt"

    @property
    def custom_loss_args(self) -> tuple[str, ...]:
        """The parameters that a user's `algorithm.loss.function` must take."""
        if self.on_policy:
            return "logprobs", "old_logprobs", "batch"
        return ("chosen", "rejected") if self.row_kind == "pair" else ("logprobs", "batch")

    @property
    def needs_teachers(self) -> bool:
        return self.teacher_output is not None

    @property
    def needs_teacher_heads(self) -> bool:
        """Whether the trainer needs each teacher's output layer, to turn hidden states into logits."""
        return self.teacher_output == "hidden_states"
