"""Serve recipes as Prefect deployments, from this process."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from pawl.components.errors import InputError
from pawl.components.handles import Listener
from pawl.infra.environment import prepare_environment
from pawl.infra.prefect_server import reporting_to
from pawl.pipelines import kubernetes
from pawl.pipelines.inspecting import ui
from pawl.pipelines.promoting import require_promotable
from pawl.pipelines.recipe_source import resolve_recipe

_POLL_SECONDS = 2


def serve(
    *recipes: str,
    overrides: Sequence[str] = (),
    cron: str | None = None,
    infra: str | None = None,
    listener: Listener = lambda event: None,
) -> None:
    """Until interrupted. Runs start one at a time, in the current folder. `cron` schedules each recipe's `retrain`.

    With `infra`, an infrastructure file, each recipe can also be launched on Kubernetes.
    """
    if not recipes:
        raise InputError("Name at least one recipe to serve.")
    if repeated := [name for name, count in Counter(Path(recipe).stem for recipe in recipes).items() if count > 1]:
        raise InputError(f"Two recipes are called {repeated[0]}, and a deployment is named after its recipe.")
    for recipe in recipes:
        resolved = resolve_recipe(recipe, overrides)
        if infra:
            kubernetes.run(recipe, *overrides, infra=infra, dry_run=True)
        if cron:
            require_promotable(resolved)
    prepare_environment()
    import prefect

    deployments = _deployments(recipes, overrides, cron, infra)
    with ui() as addresses, patch.dict(os.environ, PREFECT_API_URL=addresses.prefect_api), reporting_to(None):
        listener(f"Prefect: {addresses.prefect}\nMLflow:  {addresses.mlflow}")
        listener(
            f"Serving {', '.join(f'{each.flow_name}/{each.name}' for each in deployments)}. Start one in the UI, or:"
        )
        listener(f"  PREFECT_API_URL={addresses.prefect_api} prefect deployment run train/{Path(recipes[0]).stem}")
        prefect.serve(*deployments, limit=1, print_starting_message=False, query_seconds=_POLL_SECONDS)


def _deployments(recipes: Sequence[str], overrides: Sequence[str], cron: str | None, infra: str | None) -> list[Any]:
    from prefect.schedules import Cron
    from prefect.types.entrypoint import EntrypointType

    from pawl.pipelines.deployments import on_kubernetes, rerun, retrain, train

    try:
        schedule = Cron(cron) if cron else None
    except ValueError:
        raise InputError(f"--cron: {cron!r} is not a cron line, such as '0 2 * * *'") from None
    by_module = EntrypointType.MODULE_PATH
    deployments = []
    for recipe in recipes:
        name, parameters = Path(recipe).stem, {"recipe": recipe, "overrides": list(overrides)}
        deployments += [
            train.to_deployment(name, parameters=parameters, entrypoint_type=by_module),
            retrain.to_deployment(name, parameters=parameters, schedule=schedule, entrypoint_type=by_module),
        ]
        if infra:
            deployments.append(
                on_kubernetes.to_deployment(name, parameters=parameters | {"infra": infra}, entrypoint_type=by_module)
            )
    return [*deployments, rerun.to_deployment("step", entrypoint_type=by_module)]
