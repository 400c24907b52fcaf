"""Runs on Kubernetes: launching, following and stopping. Overrides that begin with `infra.` change the infra file."""

import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.core.handles import Listener
from pawl.components.errors import InputError, PawlError
from pawl.components.recipe.overrides import Override, override_texts
from pawl.components.recipe.presets import short_mapping
from pawl.components.runs.stored_recipes import RecipeOrigin
from pawl.infra.schedulers.kubernetes import manifests, project
from pawl.infra.schedulers.kubernetes.kubectl import Kubectl
from pawl.infra.schedulers.kubernetes.manifests import DIGEST, OWNER, ROLE, SHAPE, Job, Manifest, resource_name
from pawl.infra.schedulers.kubernetes.settings import PREFIX, Infrastructure, load_infrastructure
from pawl.pipelines.launch.recipe_source import RecipeSource, default_run_dir, recipe_origin, resolve_for_job

PathText = str | os.PathLike[str]
DEFAULT_FILE = "infra.yaml"
_ENDED = ("Complete", "Failed", "ValidationFailed")
_POLL_SECONDS = 5


def check(
    recipe: RecipeSource,
    *overrides: Override,
    infra: PathText = DEFAULT_FILE,
    name: str | None = None,
    listener: Listener = lambda event: None,
) -> list[Manifest]:
    """Have the API server validate everything that `run` and `cluster_up` would create, and return the manifests."""
    settings, resolved = _open(recipe, overrides, infra, listener)
    made = manifests.cluster_manifests(resolved, settings) if settings.cluster else []
    made += manifests.job_manifests(_job(recipe, resolved, settings, name), resolved, settings)
    _require_references(kubectl := Kubectl(settings), settings)
    kubectl.apply(made, dry_run=True)
    return made


def run(
    recipe: RecipeSource,
    *overrides: Override,
    infra: PathText = DEFAULT_FILE,
    name: str | None = None,
    dry_run: bool = False,
    replace: bool = False,
    listener: Listener = lambda event: None,
) -> list[Manifest]:
    """Submit a job, unless an identical one is under way, and return its manifests.

    The same name continues the same run. A `dry_run` only returns the manifests, and needs no cluster.
    """
    settings, resolved = _open(recipe, overrides, infra, listener)
    job = _job(recipe, resolved, settings, name)
    made = manifests.job_manifests(job, resolved, settings)
    if dry_run:
        return made
    _require_references(kubectl := Kubectl(settings), settings)
    if settings.cluster:
        _require_free_cluster(kubectl, settings.cluster, resolved, job.name)
    if (earlier := kubectl.get("rayjob", job.name)) and not _has_ended(earlier) and not replace:
        if _annotation(earlier, DIGEST) == job.digest:
            return made
        raise InputError(f"The job {job.name} is under way with another recipe or code. Use --replace, or --name.")
    kubectl.apply(made, dry_run=True)  # Validate the new job before the old one is deleted.
    kubectl.delete("rayjob", job.name)
    kubectl.apply(made)
    return made


def status(name: str | None = None, *overrides: Override, infra: PathText = DEFAULT_FILE) -> list[dict[str, Any]]:
    """Describe the named job or cluster, or else all of Pawl's jobs and standing clusters in the namespace."""
    kubectl = Kubectl(load_infrastructure(Path(infra), override_texts(overrides)))
    found = kubectl.find("rayjobs,rayclusters", f"{OWNER}={resource_name(name)}" if name else OWNER)
    if name and not found:
        raise InputError(f"There is no job or cluster {resource_name(name)} in this namespace.")
    return [_described(item) for item in found if not item["metadata"].get("ownerReferences")]


def wait(
    name: str, *overrides: Override, infra: PathText = DEFAULT_FILE, listener: Listener = lambda event: None
) -> None:
    """Wait until a job has ended. Raise `PawlError` unless it finished its run."""
    kubectl, last = Kubectl(load_infrastructure(Path(infra), override_texts(overrides))), None
    while job := kubectl.get("rayjob", resource_name(name)):
        if (now := _described(job))["state"] != last:
            listener(f"{now['name']}: {(last := now['state'])}")
        if _has_ended(job):
            if job["status"].get("jobStatus") == "SUCCEEDED":
                return
            raise PawlError(f"The job {now['name']} failed: {now['message']}. The same command continues its run.")
        time.sleep(_POLL_SECONDS)
    raise PawlError(f"The job {resource_name(name)} was deleted. The same command continues its run.")


def logs(
    name: str, *overrides: Override, infra: PathText = DEFAULT_FILE, role: str = "driver", follow: bool = False
) -> None:
    """Print the logs of a job's pods. `role` is driver, head, worker or the name of a daemon."""
    settings = load_infrastructure(Path(infra), override_texts(overrides))
    owner = resource_name(name) if role == "driver" or not settings.cluster else settings.cluster
    if role not in ("driver", "head", "worker", *settings.daemons):
        raise InputError(f"--role must be one of {', '.join(['driver', 'head', 'worker', *settings.daemons])}")
    label = f"daemon-{role}" if role in settings.daemons else role
    kubectl, selector = Kubectl(settings), f"{OWNER}={owner},{ROLE}={label}"
    if not kubectl.find("pods", selector):
        raise InputError(f"{owner} has no {role} pod. It may still be waiting: see `pawl k8s status`.")
    kubectl.show_logs(selector, follow)


def stop(name: str, *overrides: Override, infra: PathText = DEFAULT_FILE) -> list[str]:
    """Delete a job, and return the deleted resources. The run directory stays, so `run` continues the run."""
    kubectl = Kubectl(load_infrastructure(Path(infra), override_texts(overrides)))
    if not (deleted := kubectl.delete("rayjobs,configmaps", f"--selector={OWNER}={resource_name(name)}")):
        raise InputError(f"There is no job {resource_name(name)} in this namespace.")
    return deleted


def cluster_up(
    recipe: RecipeSource,
    *overrides: Override,
    infra: PathText = DEFAULT_FILE,
    dry_run: bool = False,
    listener: Listener = lambda event: None,
) -> list[Manifest]:
    """Start a standing cluster of the recipe's size with its daemons, or update the daemons if it is up already."""
    settings, resolved = _open(recipe, overrides, infra, listener)
    name = _cluster_name(settings, infra)
    made = manifests.cluster_manifests(resolved, settings)
    if dry_run:
        return made
    _require_references(kubectl := Kubectl(settings), settings)
    found = kubectl.get("raycluster", name)
    if found and _annotation(found, DIGEST) != _annotation(made[0], DIGEST):  # Applying would not change running pods.
        raise InputError(f"The cluster {name} is up with other settings. First run `pawl k8s cluster down`.")
    kubectl.apply(made, dry_run=True)
    kubectl.apply(made)
    wanted = {(item["kind"], item["metadata"]["name"]) for item in made}
    for item in kubectl.find("deployments,services", f"{OWNER}={name}"):
        key = item["kind"], item["metadata"]["name"]
        if key not in wanted and not item["metadata"].get("ownerReferences"):
            kubectl.delete(*key)
    return made


def cluster_down(*overrides: Override, infra: PathText = DEFAULT_FILE) -> list[str]:
    """Delete the standing cluster and its daemons, and return the deleted resources."""
    settings = load_infrastructure(Path(infra), override_texts(overrides))
    name, kubectl = _cluster_name(settings, infra), Kubectl(settings)
    if busy := _jobs_on(kubectl, name):
        raise InputError(f"The job {busy[0]} is under way on {name}. Stop it first: pawl k8s stop {busy[0]}")
    return kubectl.delete("rayclusters,deployments,services,configmaps", f"--selector={OWNER}={name}")


def infra_overrides(overrides: Sequence[Override]) -> list[str]:
    """Return the overrides that apply to the infrastructure file, and not to the recipe."""
    return [override for override in override_texts(overrides) if override.startswith(PREFIX)]


def _open(
    recipe: RecipeSource, overrides: Sequence[Override], infra: PathText, listener: Listener
) -> tuple[Infrastructure, Recipe]:
    settings = load_infrastructure(Path(infra), infra_overrides(overrides))
    return settings, resolve_for_job(
        recipe, [x for x in override_texts(overrides) if not x.startswith(PREFIX)], listener
    )


def _job(source: RecipeSource, recipe: Recipe, infra: Infrastructure, name: str | None) -> Job:
    origin = recipe_origin(source, Path.cwd(), is_default_dir=not name)
    if not isinstance(source, Mapping) and Path(source).is_file():  # The run directory is on another machine.
        origin = RecipeOrigin(f"the project's {origin.name}", origin.is_default_dir)
    name, needed = resource_name(name or default_run_dir(source).name), dict[str, Path]()
    if name == infra.cluster:
        raise InputError(f"The job and its cluster are both called {name}. Choose another --name.")
    mounts = [infra.storage.path, *(volume.path for volume in infra.volumes)]
    mapping = project.with_pod_paths(short_mapping(recipe), Path.cwd(), mounts, needed)
    code = project.pack(Path.cwd(), needed, recipe) if infra.code.source == "upload" else None
    digest = hashlib.sha256(code).hexdigest() if code else None
    folder = f"{infra.storage.path}/code/{digest[:16]}" if digest else infra.code.path
    description = {"recipe": mapping, "run_dir": f"{infra.storage.path}/runs/{name}", "project": folder, "code": digest}
    return Job(name, description | {"variables": origin.as_variables()}, code)


def _require_references(kubectl: Kubectl, infra: Infrastructure) -> None:
    """Refuse a missing claim, secret or service account. A pod would wait for it for ever, and hardly say why."""
    secrets = dict.fromkeys([*(secret.name for secret in infra.secrets.values()), *infra.image_pull_secrets])
    wanted = [("persistentvolumeclaim", infra.storage.claim), *(("secret", name) for name in secrets)]
    wanted += [("serviceaccount", infra.service_account)] if infra.service_account else []
    if missing := [f"{kind} {name}" for kind, name in wanted if kubectl.exists(kind, name) is False]:
        raise InputError(f"The namespace {infra.namespace} has no {' and no '.join(missing)}.")


def _require_free_cluster(kubectl: Kubectl, name: str, recipe: Recipe, job: str) -> None:
    if (cluster := kubectl.get("raycluster", name)) is None:
        raise InputError(f"The cluster {name} is not up. Start it with `pawl k8s cluster up`.")
    shape, wanted = _annotation(cluster, SHAPE) or "0x0", manifests.shape_of(recipe)
    if any(int(have) < int(need) for have, need in zip(shape.split("x"), wanted.split("x"), strict=True)):
        raise InputError(f"The recipe needs {wanted} (nodes x GPUs), and the cluster {name} has {shape}.")
    if others := [other for other in _jobs_on(kubectl, name) if other != job]:
        raise InputError(f"The cluster {name} takes one job at a time, and {others[0]} is under way.")


def _jobs_on(kubectl: Kubectl, cluster: str) -> list[str]:
    jobs = (job for job in kubectl.find("rayjobs", OWNER) if not _has_ended(job))
    return [x["metadata"]["name"] for x in jobs if x["spec"].get("clusterSelector") == {"ray.io/cluster": cluster}]


def _cluster_name(settings: Infrastructure, file: PathText) -> str:
    if settings.cluster is None:
        raise InputError(f"{file}: cluster is required: it names the standing cluster")
    return settings.cluster


def _annotation(item: Manifest, name: str) -> str | None:
    return item["metadata"].get("annotations", {}).get(name)


def _has_ended(job: Manifest) -> bool:
    return job.get("status", {}).get("jobDeploymentStatus") in _ENDED


def _described(item: Manifest) -> dict[str, Any]:
    found = item.get("status", {})
    waiting = "Queued" if item["spec"].get("suspend") else "Submitted"
    return {
        "name": item["metadata"]["name"],
        "kind": "job" if item["kind"] == "RayJob" else "cluster",
        "state": found.get("jobDeploymentStatus") or found.get("state") or waiting,
        "failed_tries": found.get("failed", 0),
        "message": found.get("message", ""),
        "run_dir": _annotation(item, "pawl/run-dir"),
    }
