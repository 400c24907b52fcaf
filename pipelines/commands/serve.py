"""The command that serves recipes and pipelines as Prefect deployments from this process."""

import os
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from pawl.components.core.handles import Listener
from pawl.components.errors import InputError
from pawl.components.recipe.overrides import Override, override_texts
from pawl.infra.process.environment import prepare_environment
from pawl.infra.services.prefect_server import reporting_to
from pawl.pipelines import kubernetes
from pawl.pipelines.commands.promoting import require_promotable
from pawl.pipelines.commands.ui import ui
from pawl.pipelines.launch.pipeline_source import is_pipeline, shipped_pipelines
from pawl.pipelines.launch.recipe_source import require_no_python_objects, resolve_recipe, shipped_recipes
from pawl.pipelines.staged.loading import load_pipeline

_POLL_SECONDS = 2


def serve(
    *recipes: str,
    overrides: Sequence[Override] = (),
    cron: str | None = None,
    infra: str | None = None,
    listener: Listener = lambda event: None,
) -> None:
    """Serve deployments of recipes and pipelines until interrupted. Runs start one at a time, in the current folder.

    `cron` schedules each pipeline, and each recipe's `retrain`. With `infra`, an infrastructure file, a recipe's runs
    can also go to Kubernetes.
    """
    if not recipes:
        raise InputError("Name at least one recipe to serve.")
    if repeated := [name for name, count in Counter(Path(recipe).stem for recipe in recipes).items() if count > 1]:
        raise InputError(f"Two recipes are called {repeated[0]}, and a deployment is named after its recipe.")
    texts = override_texts(overrides)
    for recipe in recipes:
        _check_served(recipe, texts, cron, infra)
    prepare_environment()
    import prefect

    deployments = _deployments(recipes, texts, cron, infra)
    with ui() as addresses, patch.dict(os.environ, addresses.prefect_environment), reporting_to(None):
        for note in addresses.notes:
            listener(note)
        names = ", ".join(f"{deployment.flow_name}/{deployment.name}" for deployment in deployments)
        listener(f"Serving {names}. Start one in the UI, or:")
        start = shlex.join(["prefect", "deployment", "run", f"{deployments[0].flow_name}/{deployments[0].name}"])
        listener(f"  {addresses.prefect_variables} {start}")
        prefect.serve(*deployments, limit=1, print_starting_message=False, query_seconds=_POLL_SECONDS)


def _check_served(recipe: str, overrides: Sequence[str], cron: str | None, infra: str | None) -> None:
    if Path(recipe).is_dir() and recipe not in shipped_recipes() | shipped_pipelines():
        hint = f"To serve a model by OpenAI's API, use `pawl chat {recipe} --serve`."
        raise InputError(f"{recipe} is a folder, and `pawl serve` takes recipes and pipelines", hint=hint)
    if is_pipeline(recipe):
        if infra:
            raise InputError(f"{recipe} is a pipeline, and only a recipe can be sent to Kubernetes", key="--infra")
        for stage in load_pipeline(recipe, overrides).stages.values():
            require_no_python_objects(stage.recipe, "A served flow")
        return
    resolved = resolve_recipe(recipe, overrides)
    require_no_python_objects(resolved, "A served flow")
    if infra:
        kubernetes.run(recipe, *overrides, infra=infra, dry_run=True)
    if cron:
        require_promotable(resolved)


def _deployments(recipes: Sequence[str], overrides: Sequence[str], cron: str | None, infra: str | None) -> list[Any]:
    from prefect.schedules import Cron
    from prefect.types.entrypoint import EntrypointType

    from pawl.pipelines.deployments import on_kubernetes, pipeline, rerun, retrain, train

    try:
        plan = Cron(cron) if cron else None
    except ValueError:
        raise InputError(f"{cron!r} is not a cron line, such as '0 2 * * *'", key="--cron") from None
    by_module = EntrypointType.MODULE_PATH
    deployments = []
    for recipe in recipes:
        name, parameters = Path(recipe).stem, {"recipe": recipe, "overrides": list(overrides)}
        if is_pipeline(recipe):
            given = {"file": recipe, "overrides": list(overrides)}
            deployments.append(pipeline.to_deployment(name, parameters=given, schedule=plan, entrypoint_type=by_module))
            continue
        deployments.append(train.to_deployment(name, parameters=parameters, entrypoint_type=by_module))
        deployments.append(retrain.to_deployment(name, parameters=parameters, schedule=plan, entrypoint_type=by_module))
        if infra:
            with_infra = parameters | {"infra": infra}
            deployments.append(on_kubernetes.to_deployment(name, parameters=with_infra, entrypoint_type=by_module))
    return [*deployments, rerun.to_deployment("step", entrypoint_type=by_module)]
