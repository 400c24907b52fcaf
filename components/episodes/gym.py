"""Plays one episode through the `/run` of a NeMo Gym agent, whose model server calls Pawl's endpoint."""

import json
from typing import Any

import httpx

from pawl.components.config.episodes import GymSettings
from pawl.components.episodes.runners import Policy
from pawl.components.episodes.turns import EPISODE_FIELD, TOKEN_FIELDS, Assignment, Ending, GymRollout, Turn
from pawl.components.errors import PawlError, brief
from pawl.components.records import Grade
from pawl.components.rewards.functions.results import as_grade
from pawl.components.rows.episodes import gym_route
from pawl.components.secrets import masked

_CONNECT_SECONDS = 30


class GymRunner:
    def __init__(self, settings: GymSettings) -> None:
        self._settings = settings
        # Making a client is slow, so it is done before the fork. The client connects only in the episodes' processes.
        self._client = httpx.Client(timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS), trust_env=False)

    def play(self, assignment: Assignment, policy: Policy) -> Ending:
        url = gym_route(assignment.row, assignment.gym_urls or self._settings.agents).rstrip("/") + "/run"
        given, sampling = assignment.row["responses_create_params"], assignment.sampling
        limit = min(given.get("max_output_tokens") or assignment.max_new_tokens, assignment.max_new_tokens)
        parameters = given | {"temperature": sampling.temperature, "top_p": sampling.top_p, "max_output_tokens": limit}
        if assignment.gym_urls:
            parameters["metadata"] = _naming_episode(given.get("metadata") or {}, assignment.secret)
        try:
            response = self._client.post(url, json=assignment.row | {"responses_create_params": parameters})
        except httpx.HTTPError as error:
            raise PawlError(f"{url} does not answer ({brief(error)})") from None
        if not response.is_success:
            raise PawlError(f"{url} answered {response.status_code}: {' '.join(masked(response.text).split())[:1000]}")
        try:
            return _ending(response.json(), given.get("input"))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise PawlError(f"{url} gave no usable rollout ({brief(error)}): {masked(response.text)[:300]}") from None


def _naming_episode(metadata: dict[str, Any], secret: str) -> dict[str, Any]:
    """Add the episode's secret to the fields that Gym's model server copies into each call of the policy."""
    extra = json.loads(metadata.get("extra_body") or "{}")
    return metadata | {"extra_body": json.dumps(extra | {EPISODE_FIELD: secret})}


def _ending(result: Any, given: Any) -> Ending:
    if error := result["response"].get("error"):
        raise ValueError(json.dumps(error))
    grade, items = as_grade(result["reward"]), result["response"]["output"]
    if grade.error:
        raise ValueError(f"its reward is {result['reward']!r}")
    outputs = [{name: x for name, x in item.items() if name not in TOKEN_FIELDS and x is not None} for item in items]
    ends = [index for index, item in enumerate(items) if item.get("generation_token_ids")]
    if not ends:
        raise ValueError("it has no token ids; Gym's model server needs return_token_id_information: true")
    turns = [Turn(*(items[index][name] for name in TOKEN_FIELDS)) for index in ends]
    is_flagged = bool(result.get("mask_sample") or (result.get("instance_config") or {}).get("mask_sample"))
    parts = as_grade(result.get("reward_components") or 0).components
    return Ending(
        Grade(grade.reward, parts), gym=GymRollout(given, outputs, turns, [outputs[x] for x in ends], is_flagged)
    )
