"""Launch, watch and stop runs on Kubernetes. Overrides that begin with `infra.` are for the infrastructure file."""

import hashlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pawl.components.errors import InputError, PawlError
from pawl.components.handles import Listener
from pawl.components.recipe.presets import short_mapping
from pawl.components.recipe.schema import Recipe
from pawl.infra.kubernetes import manifests, project
from pawl.infra.kubernetes.kubectl import Kubectl
from pawl.infra.kubernetes.manifests import DIGEST, OWNER, ROLE, SHAPE, Job, Manifest, resource_name
from pawl.infra.kubernetes.settings import PREFIX, Infrastructure, load_infrastructure
from pawl.pipelines.recipe_source import RecipeSource, default_run_dir, resolve_for_job

PathText = str | os.PathLike[str]
DEFAULT_FILE = "infra.yaml"
_ENDED = ("Complete", "Failed", "ValidationFailed")
_POLL_SECONDS = 5


def check(
    recipe: RecipeSource,
    *overrides: str,
    infra: PathText = DEFAULT_FILE,
    name: str | None = None,
    listener: Listener = lambda event: None,
) -> list[Manifest]:
    """Has the API server validate all that `run` and `cluster_up` would make, and makes none of it."""
    settings, resolved = _open(recipe, overrides, infra, listener)
    made = manifests.cluster_manifests(resolved, settings) if settings.cluster else []
    made += manifests.job_manifests(_job(recipe, resolved, settings, name), resolved, settings)
    _require_references(kubectl := Kubectl(settings), settings)
    kubectl.apply(made, dry_run=True)
    return made


def run(
    recipe: RecipeSource,
    *overrides: str,
    infra: PathText = DEFAULT_FILE,
    name: str | None = None,
    dry_run: bool = False,
    replace: bool = False,
    listener: Listener = lambda event: None,
) -> list[Manifest]:
    """Submit the job, unless the same one is under way. The same name continues the same run.

    A `dry_run` only returns the manifests, and needs no cluster.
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
        if earlier["metadata"].get("annotations", {}).get(DIGEST) == job.digest:
            return made
        raise InputError(f"The job {job.name} is under way with another recipe or code. Use --replace, or --name.")
    kubectl.apply(made, dry_run=True)  # Before anything is given up for it.
    kubectl.delete("rayjob", job.name)
    kubectl.apply(made)
    return made


def status(name: str | None = None, *overrides: str, infra: PathText = DEFAULT_FILE) -> list[dict[str, Any]]:
    """Of that job, or of all Pawl's jobs and standing clusters in the namespace."""
    kubectl = Kubectl(load_infrastructure(Path(infra), overrides))
    found = kubectl.find("rayjobs,rayclusters", f"{OWNER}={resource_name(name)}" if name else OWNER)
    if name and not found:
        raise InputError(f"There is no job or cluster {resource_name(name)} in this namespace.")
    return [_described(item) for item in found if not item["metadata"].get("ownerReferences")]


def wait(name: str, *overrides: str, infra: PathText = DEFAULT_FILE, listener: Listener = lambda event: None) -> None:
    """Until the job has ended. Raises `PawlError` unless it finished its run."""
    kubectl, last = Kubectl(load_infrastructure(Path(infra), overrides)), None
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
    name: str, *overrides: str, infra: PathText = DEFAULT_FILE, role: str = "driver", follow: bool = False
) -> None:
    """Prints them. `role` is driver, head, worker or the name of a daemon."""
    settings = load_infrastructure(Path(infra), overrides)
    owner = resource_name(name) if role == "driver" or not settings.cluster else settings.cluster
    if role not in ("driver", "head", "worker", *settings.daemons):
        raise InputError(f"--role must be one of {', '.join(['driver', 'head', 'worker', *settings.daemons])}")
    kubectl, selector = Kubectl(settings), f"{OWNER}={owner},{ROLE}={'daemon-' * (role in settings.daemons)}{role}"
    if not kubectl.find("pods", selector):
        raise InputError(f"{owner} has no {role} pod. It may still be waiting: see `pawl k8s status`.")
    kubectl.show_logs(selector, follow)


def stop(name: str, *overrides: str, infra: PathText = DEFAULT_FILE) -> list[str]:
    """Deletes the job. Its run directory stays, so `run` continues it. Returns what was deleted."""
    kubectl = Kubectl(load_infrastructure(Path(infra), overrides))
    if not (deleted := kubectl.delete("rayjobs,configmaps", f"--selector={OWNER}={resource_name(name)}")):
        raise InputError(f"There is no job {resource_name(name)} in this namespace.")
    return deleted


def cluster_up(
    recipe: RecipeSource,
    *overrides: str,
    infra: PathText = DEFAULT_FILE,
    dry_run: bool = False,
    listener: Listener = lambda event: None,
) -> list[Manifest]:
    """A standing cluster of the recipe's size, with its daemons. Again, it brings the daemons up to date."""
    settings, resolved = _open(recipe, overrides, infra, listener)
    name = _cluster_name(settings, infra)
    made = manifests.cluster_manifests(resolved, settings)
    if not dry_run:
        _require_references(kubectl := Kubectl(settings), settings)
        found, digest = kubectl.get("raycluster", name), made[0]["metadata"]["annotations"][DIGEST]
        if found and found["metadata"].get("annotations", {}).get(DIGEST) != digest:  # Its pods would stay as they are.
            raise InputError(f"The cluster {name} is up with other settings. First run `pawl k8s cluster down`.")
        kubectl.apply(made, dry_run=True)
        kubectl.apply(made)
        wanted = {(item["kind"], item["metadata"]["name"]) for item in made}
        for item in kubectl.find("deployments,services", f"{OWNER}={name}"):
            if (key := (item["kind"], item["metadata"]["name"])) not in wanted and not item["metadata"].get(
                "ownerReferences"
            ):
                kubectl.delete(*key)
    return made


def cluster_down(*overrides: str, infra: PathText = DEFAULT_FILE) -> list[str]:
    settings = load_infrastructure(Path(infra), overrides)
    name, kubectl = _cluster_name(settings, infra), Kubectl(settings)
    if busy := _jobs_on(kubectl, name):
        raise InputError(f"The job {busy[0]} is under way on {name}. Stop it first: pawl k8s stop {busy[0]}")
    return kubectl.delete("rayclusters,deployments,services,configmaps", f"--selector={OWNER}={name}")


def own_overrides(overrides: Sequence[str]) -> list[str]:
    """Those that are for the infrastructure file."""
    return [override for override in overrides if override.startswith(PREFIX)]


def _open(
    recipe: RecipeSource, overrides: Sequence[str], infra: PathText, listener: Listener
) -> tuple[Infrastructure, Recipe]:
    settings = load_infrastructure(Path(infra), own_overrides(overrides))
    return settings, resolve_for_job(recipe, [x for x in overrides if not x.startswith(PREFIX)], listener)


def _job(source: RecipeSource, recipe: Recipe, infra: Infrastructure, name: str | None) -> Job:
    name, needed = resource_name(name or default_run_dir(source).name), list[Path]()
    if name == infra.cluster:
        raise InputError(f"The job and its cluster are both called {name}. Choose another --name.")
    mounts = [infra.storage.path, *(volume.path for volume in infra.volumes)]
    mapping = project.portable(short_mapping(recipe), Path.cwd(), mounts, needed)
    code = project.packed(Path.cwd(), needed) if infra.code.source == "upload" else None
    digest = hashlib.sha256(code).hexdigest() if code else None
    folder = f"{infra.storage.path}/code/{digest[:16]}" if digest else infra.code.path
    return Job(
        name,
        {"recipe": mapping, "run_dir": f"{infra.storage.path}/runs/{name}", "project": folder, "code": digest},
        code,
    )


def _require_references(kubectl: Kubectl, infra: Infrastructure) -> None:
    """A pod that lacks one waits for ever, and says little about it."""
    secrets = dict.fromkeys([*(secret.name for secret in infra.secrets.values()), *infra.image_pull_secrets])
    wanted = [("persistentvolumeclaim", infra.storage.claim), *(("secret", name) for name in secrets)]
    wanted += [("serviceaccount", infra.service_account)] if infra.service_account else []
    if missing := [f"{kind} {name}" for kind, name in wanted if kubectl.exists(kind, name) is False]:
        raise InputError(f"The namespace {infra.namespace} has no {' and no '.join(missing)}.")


def _require_free_cluster(kubectl: Kubectl, name: str, recipe: Recipe, job: str) -> None:
    if (cluster := kubectl.get("raycluster", name)) is None:
        raise InputError(f"The cluster {name} is not up. Start it with `pawl k8s cluster up`.")
    shape, wanted = cluster["metadata"].get("annotations", {}).get(SHAPE, "0x0"), manifests.shape_of(recipe)
    if any(int(have) < int(need) for have, need in zip(shape.split("x"), wanted.split("x"), strict=True)):
        raise InputError(f"The recipe needs {wanted} (nodes x GPUs), and the cluster {name} has {shape}.")
    if others := [other for other in _jobs_on(kubectl, name) if other != job]:
        raise InputError(f"The cluster {name} takes one job at a time, and {others[0]} is under way.")


def _jobs_on(kubectl: Kubectl, cluster: str) -> list[str]:
    jobs = (job for job in kubectl.find("rayjobs", OWNER) if not _has_ended(job))
    return [
        job["metadata"]["name"] for job in jobs if job["spec"].get("clusterSelector") == {"ray.io/cluster": cluster}
    ]


def _cluster_name(settings: Infrastructure, file: PathText) -> str:
    if settings.cluster is None:
        raise InputError(f"{file}: cluster is required: it names the standing cluster")
    return settings.cluster


def _has_ended(job: Manifest) -> bool:
    return job.get("status", {}).get("jobDeploymentStatus") in _ENDED


def _described(item: Manifest) -> dict[str, Any]:
    found, notes = item.get("status", {}), item["metadata"].get("annotations", {})
    waiting = "Queued" if item["spec"].get("suspend") else "Submitted"
    return {
        "name": item["metadata"]["name"],
        "kind": "job" if item["kind"] == "RayJob" else "cluster",
        "state": found.get("jobDeploymentStatus") or found.get("state") or waiting,
        "failed_tries": found.get("failed", 0),
        "message": found.get("message", ""),
        "run_dir": notes.get("pawl/run-dir"),
    }
