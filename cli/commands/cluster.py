"""The commands that launch runs on a cluster: `pawl node`, `pawl k8s` and `pawl slurm`."""

import json
import shlex
from dataclasses import fields
from typing import Annotated, Any, Literal

from typer import Context, Option

from pawl import pipelines
from pawl.cli.app import CLUSTERS, command, group
from pawl.cli.output import field_lines, print_note, print_report, table_lines, until_interrupted
from pawl.cli.parameters import Json, Overrides, RecipeName, argument, flag, option, overrides_argument
from pawl.cli.progress import ProgressPrinter
from pawl.components.errors import InputError

Address = Annotated[str, option("IP", "The address at which other nodes reach this machine.")]
Cpus = Annotated[int | None, option("N", "The number of cores to offer.", "all")]
Gpus = Annotated[int | None, option("N", "The number of GPUs to offer.", "all")]
Infra = Annotated[str, option("FILE", "The infrastructure file.")]
InfraOverrides = Annotated[list[str], overrides_argument("Overrides. infra.KEY=VALUE changes the infrastructure file.")]
JobName = Annotated[str, argument("NAME", "The job's name.")]
NewJobName = Annotated[str | None, option("NAME", "The name of the job and its run directory.", "the recipe's")]
DryRun = Annotated[bool, flag("--dry-run", "Only print what would be submitted.")]
_INFRA_FILE = "infra.yaml"

node = group("node", "Make this machine a node of a Ray cluster.", CLUSTERS)
k8s = group("k8s", "Launch and manage runs on Kubernetes.", CLUSTERS)
cluster = group("cluster", "Manage the standing cluster and its daemons.", parent=k8s)
slurm = group("slurm", "Launch a run on Slurm.", CLUSTERS)


@command("pawl node head --address 10.0.0.1", parent=node)
def head(
    address: Address,
    port: Annotated[int, option("PORT", "The port at which other nodes join.")] = 6379,
    cpus: Cpus = None,
    gpus: Gpus = None,
) -> None:
    """Start a cluster with this machine as its head, until interrupted."""
    with until_interrupted():
        pipelines.node(address, port=port, cpus=cpus, gpus=gpus, listener=ProgressPrinter())


@command("pawl node join 10.0.0.1 --address 10.0.0.2", parent=node)
def join(
    head: Annotated[str, argument("HEAD", "The head's HOST or HOST:PORT.")],
    address: Address,
    cpus: Cpus = None,
    gpus: Gpus = None,
) -> None:
    """Join a cluster, until interrupted."""
    with until_interrupted():
        pipelines.node(address, head, cpus=cpus, gpus=gpus, listener=ProgressPrinter())


@command("pawl k8s check grpo-8b-8gpu", parent=k8s)
def check(recipe: RecipeName, overrides: InfraOverrides, infra: Infra = _INFRA_FILE, name: NewJobName = None) -> None:
    """Have the API server validate the job, without creating anything."""
    manifests = pipelines.kubernetes.check(recipe, *overrides, infra=infra, name=name, listener=print_note)
    print(f"The API server accepts {_listed(manifests)}.")


@command("pawl k8s run grpo-8b-8gpu infra.namespace=research --wait", parent=k8s)
def run(
    recipe: RecipeName,
    overrides: InfraOverrides,
    infra: Infra = _INFRA_FILE,
    name: NewJobName = None,
    dry_run: DryRun = False,
    replace: Annotated[bool, flag("--replace", "First delete an unfinished job of the same name.")] = False,
    wait: Annotated[bool, flag("--wait", "Wait until the job has ended.")] = False,
) -> None:
    """Submit a job. The same name continues the same run."""
    manifests = pipelines.kubernetes.run(
        recipe, *overrides, infra=infra, name=name, dry_run=dry_run, replace=replace, listener=print_note
    )
    _print_submission(manifests, dry_run)
    if wait and not dry_run:
        job, settings = manifests[-1]["metadata"]["name"], pipelines.kubernetes.infra_overrides(overrides)
        pipelines.kubernetes.wait(job, *settings, infra=infra, listener=ProgressPrinter())


@command("pawl k8s status", parent=k8s)
def status(
    name: Annotated[str | None, argument("NAME", "A job or cluster. Default: all in the namespace.")] = None,
    *,
    overrides: InfraOverrides,
    infra: Infra = _INFRA_FILE,
    as_json: Json = False,
) -> None:
    """Show jobs and standing clusters."""
    if name and "=" in name and pipelines.kubernetes.infra_overrides([name]):  # The name was left out.
        overrides.insert(0, name)
        name = None
    found = pipelines.kubernetes.status(name, *overrides, infra=infra)
    print_report(found, as_json, lambda: table_lines(found) or ["No jobs or clusters."])


@command("pawl k8s logs grpo-8b-8gpu --follow", parent=k8s)
def logs(
    name: JobName,
    overrides: InfraOverrides,
    infra: Infra = _INFRA_FILE,
    role: Annotated[str, option("ROLE", "The pods to read: driver, head, worker, or a daemon's name.")] = "driver",
    follow: Annotated[bool, flag("--follow", "Keep printing new output.")] = False,
) -> None:
    """Print a job's output."""
    pipelines.kubernetes.logs(name, *overrides, infra=infra, role=role, follow=follow)


@command("pawl k8s stop grpo-8b-8gpu", parent=k8s)
def stop(name: JobName, overrides: InfraOverrides, infra: Infra = _INFRA_FILE) -> None:
    """Delete a job, and keep its run directory."""
    print(f"Deleted {', '.join(pipelines.kubernetes.stop(name, *overrides, infra=infra))}.")


@command("pawl k8s cluster up grpo-8b-8gpu infra.cluster=lab", parent=cluster)
def up(recipe: RecipeName, overrides: InfraOverrides, infra: Infra = _INFRA_FILE, dry_run: DryRun = False) -> None:
    """Start the standing cluster at the recipe's size, or update its daemons."""
    manifests = pipelines.kubernetes.cluster_up(recipe, *overrides, infra=infra, dry_run=dry_run, listener=print_note)
    _print_submission(manifests, dry_run)


@command("pawl k8s cluster down infra.cluster=lab", parent=cluster)
def down(overrides: InfraOverrides, infra: Infra = _INFRA_FILE) -> None:
    """Delete the standing cluster and its daemons."""
    print(f"Deleted {', '.join(pipelines.kubernetes.cluster_down(*overrides, infra=infra)) or 'nothing'}.")


@command("pawl slurm run grpo-8b-8gpu --partition gpu --time 8:00:00", parent=slurm, name="run")
def run_on_slurm(
    context: Context,
    recipe: RecipeName,
    overrides: Overrides,
    run_dir: Annotated[str | None, option("DIR", "The run directory, on shared storage.", "runs/RECIPE")] = None,
    time: Annotated[str | None, option("TIME", "The time limit of each allocation.", "4:00:00")] = None,
    save_seconds: Annotated[int | None, option("N", "Save and stop this long before the limit.", "300")] = None,
    max_requeues: Annotated[int | None, option("N", "How often the job may requeue itself.", "100")] = None,
    partition: Annotated[str | None, option("NAME", "The Slurm partition.")] = None,
    account: Annotated[str | None, option("NAME", "The Slurm account.")] = None,
    container: Annotated[str | None, option("IMAGE", "A container image that has Pawl.")] = None,
    runtime: Annotated[Literal["pyxis", "apptainer"] | None, Option(help="Runs the image. Default: pyxis.")] = None,
    mount: Annotated[list[str] | None, option("DIR", "Another folder to mount in the container.")] = None,
    python: Annotated[str | None, option("PATH", "The nodes' interpreter.", "this one, or the container's")] = None,
    interface: Annotated[str | None, option("NAME", "The network between nodes.", "that of the host name")] = None,
    sbatch: Annotated[list[str] | None, option("OPTION", "An option for sbatch, as in --sbatch=--qos=high.")] = None,
    dry_run: DryRun = False,
) -> None:
    """Submit a job that requeues itself until the run has finished."""
    if runtime and not container:
        raise InputError("--runtime is for a --container")
    given: dict[str, Any] = {**context.params, "mounts": mount}
    names = (field.name for field in fields(pipelines.slurm.SlurmOptions))
    options = pipelines.slurm.SlurmOptions(**{name: given[name] for name in names if given[name] is not None})
    job = pipelines.slurm.run(
        recipe, *overrides, run_dir=run_dir, options=options, dry_run=dry_run, listener=print_note
    )
    if dry_run:
        print(f"{shlex.join(job['command'])}\n\n{job['script']}", end="")
    else:
        lines = field_lines([("Log", job["log"]), ("Status", f"pawl status {shlex.quote(job['run_dir'])}")])
        print(f"Submitted job {job['job_id']}.", *lines, sep="\n")


def _print_submission(manifests: list[dict[str, Any]], dry_run: bool) -> None:
    import yaml

    if dry_run:  # The copy through JSON separates shared objects, which YAML would write as aliases.
        print(yaml.safe_dump_all(json.loads(json.dumps(manifests)), sort_keys=False, allow_unicode=True), end="")
    else:
        print(f"Submitted {_listed(manifests)}. See `pawl k8s status`.", flush=True)


def _listed(manifests: list[dict[str, Any]]) -> str:
    return ", ".join(f"{item['kind']} {item['metadata']['name']}" for item in manifests)
