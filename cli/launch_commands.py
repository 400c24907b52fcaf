"""The commands that launch on a scheduler."""

import json
import shlex
import sys
from argparse import Namespace
from dataclasses import fields

import yaml

from pawl.cli.progress import ProgressPrinter
from pawl.cli.tables import table_lines
from pawl.components.errors import InputError


def k8s(arguments: Namespace) -> None:
    from pawl.pipelines import kubernetes

    action, infra = getattr(arguments, "direction", arguments.action), arguments.infra
    if action == "status" and "=" in (arguments.name or "") and kubernetes.own_overrides([arguments.name]):
        arguments.overrides, arguments.name = [arguments.name, *arguments.overrides], None
    overrides = arguments.overrides
    if action == "status":
        found = kubernetes.status(arguments.name, *overrides, infra=infra)
        print(
            json.dumps(found, indent=2) if arguments.json else "\n".join(table_lines(found)) or "No jobs or clusters."
        )
    elif action == "logs":
        kubernetes.logs(arguments.name, *overrides, infra=infra, role=arguments.role, follow=arguments.follow)
    elif action in ("stop", "down"):
        deleted = (
            kubernetes.stop(arguments.name, *overrides, infra=infra)
            if action == "stop"
            else kubernetes.cluster_down(*overrides, infra=infra)
        )
        print(f"Deleted {', '.join(deleted) or 'nothing'}.")
    elif action == "check":
        made = kubernetes.check(arguments.recipe, *overrides, infra=infra, name=arguments.name, listener=_note)
        print(f"The API server accepts {_listed(made)}.")
    else:
        _submit(arguments, is_job=action == "run")


def _submit(arguments: Namespace, is_job: bool) -> None:
    from pawl.pipelines import kubernetes

    given, options = (arguments.recipe, *arguments.overrides), {"infra": arguments.infra, "dry_run": arguments.dry_run}
    if is_job:
        made = kubernetes.run(*given, name=arguments.name, replace=arguments.replace, listener=_note, **options)
    else:
        made = kubernetes.cluster_up(*given, listener=_note, **options)
    if arguments.dry_run:
        print(yaml.safe_dump_all(json.loads(json.dumps(made)), sort_keys=False, allow_unicode=True), end="")
        return
    print(f"Submitted {_listed(made)}. See `pawl k8s status`.", flush=True)
    if is_job and arguments.wait:
        own = kubernetes.own_overrides(arguments.overrides)
        kubernetes.wait(made[-1]["metadata"]["name"], *own, infra=arguments.infra, listener=ProgressPrinter())


def slurm(arguments: Namespace) -> None:
    from pawl.pipelines.slurm import SlurmOptions, run

    if arguments.runtime and not arguments.container:
        raise InputError("--runtime is for a --container")
    given = {x.name: value for x in fields(SlurmOptions) if (value := getattr(arguments, x.name)) is not None}
    job = run(
        arguments.recipe,
        *arguments.overrides,
        run_dir=arguments.run_dir,
        options=SlurmOptions(**given),
        dry_run=arguments.dry_run,
        listener=_note,
    )
    if arguments.dry_run:
        print(f"{shlex.join(job['command'])}\n\n{job['script']}", end="")
    else:
        print(
            f"Submitted job {job['job_id']}.\nLog:    {job['log']}\nStatus: pawl status {shlex.quote(job['run_dir'])}"
        )


def _note(event: object) -> None:
    """Apart from the manifests, which may be piped on."""
    print(event, file=sys.stderr)


def _listed(manifests: list[dict]) -> str:
    return ", ".join(f"{item['kind']} {item['metadata']['name']}" for item in manifests)
