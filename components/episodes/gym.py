"""Playing one episode through the `/run` of a NeMo Gym agent, whose model server calls Pawl's endpoint."""

import json
from typing import Any

import httpx

from pawl.components.environments.user_function import as_grade
from pawl.components.episodes.exchange import Assignment, Ending, Turn
from pawl.components.episodes.players import Policy
from pawl.components.episodes.rows import gym_agent
from pawl.components.errors import PawlError, brief
from pawl.components.recipe.episodes import GymSettings
from pawl.components.records import Grade

_CONNECT_SECONDS = 30
_TOKEN_FIELDS = ("prompt_token_ids", "generation_token_ids", "generation_log_probs")


class GymPlayer:
    def __init__(self, settings: GymSettings) -> None:
        self._settings = settings
        # Made once, as that is slow. It connects only in the episodes' own processes.
        self._client = httpx.Client(timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS), trust_env=False)

    def play(self, assignment: Assignment, policy: Policy) -> Ending:
        url, given = (
            f"{gym_agent(assignment.row, self._settings).rstrip('/')}/run",
            assignment.row["responses_create_params"],
        )
        parameters = given | {
            "temperature": assignment.sampling.temperature,
            "top_p": assignment.sampling.top_p,
            "max_output_tokens": min(
                given.get("max_output_tokens") or assignment.max_new_tokens, assignment.max_new_tokens
            ),
        }
        try:
            response = self._client.post(url, json=assignment.row | {"responses_create_params": parameters})
        except httpx.HTTPError as error:
            raise PawlError(f"{url} does not answer ({brief(error)})") from None
        if not response.is_success:
            raise PawlError(f"{url} answered {response.status_code}: {' '.join(response.text.split())[:1000]}")
        try:
            return _ending(response.json(), given.get("input"))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise PawlError(f"{url} gave no usable rollout ({brief(error)}): {response.text[:300]}") from None


def _ending(result: Any, given: Any) -> Ending:
    if error := result["response"].get("error"):
        raise ValueError(json.dumps(error))
    grade, items = as_grade(result["reward"]), result["response"]["output"]
    if grade.error:
        raise ValueError(f"its reward is {result['reward']!r}")
    turns = [Turn(*(item[name] for name in _TOKEN_FIELDS)) for item in items if item.get("generation_token_ids")]
    if not turns:
        raise ValueError("it has no token ids; Gym's model server needs return_token_id_information: true")
    shown = [{name: x for name, x in item.items() if name not in _TOKEN_FIELDS and x is not None} for item in items]
    opening = given if isinstance(given, list) else [{"role": "user", "content": given}]
    return Ending(Grade(grade.reward), turns=turns, messages=[*opening, *shown])
