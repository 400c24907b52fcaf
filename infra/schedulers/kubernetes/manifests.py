"""Pure functions that build the Kubernetes manifests of a job and of a standing cluster.

Text that the user chose reaches a job in a ConfigMap and never on a command line, which KubeRay passes to shells.
"""

import base64
import hashlib
import json
import re
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.core.files import digest_of
from pawl.infra.process.entry_points import EntryPoint
from pawl.infra.process.environment import NO_TELEMETRY
from pawl.infra.schedulers.kubernetes.settings import Daemon, Infrastructure, Size

Manifest = dict[str, Any]
OWNER, ROLE, DIGEST, SHAPE = "pawl/owner", "pawl/role", "pawl/digest", "pawl/shape"
JOB_FOLDER, JOB_FILE, CODE_FILE = "/etc/pawl-job", "job.json", "code.tar.gz"
_LONGEST_NAME = 40
_CPUS_PER_GPU, _GIB_PER_GPU = 8, 100
_SAVING_SECONDS = 120


@dataclass(frozen=True)
class Job:
    """The files that one submission sends to the cluster."""

    name: str
    description: dict[str, Any]  # The contents of JOB_FILE, which `kubernetes_entry` reads.
    code: bytes | None  # The project's archive, if it is uploaded.

    @property
    def digest(self) -> str:
        return digest_of(self.description)[:16]


def resource_name(text: str) -> str:
    """Convert any text to a DNS label. A name that had to change gets a hash, so that different names stay apart."""
    plain = re.sub("[^a-z0-9]+", "-", text.lower()).lstrip("-0123456789").rstrip("-")
    if plain == text and 0 < len(text) <= _LONGEST_NAME:
        return text
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
    return f"{plain[: _LONGEST_NAME - 7].rstrip('-') or 'run'}-{digest}"


def shape_of(recipe: Recipe) -> str:
    return f"{recipe.resources.nodes}x{recipe.resources.gpus_per_node}"


def job_manifests(job: Job, recipe: Recipe, infra: Infrastructure) -> list[Manifest]:
    """Return a job's ConfigMap and RayJob. On a standing cluster, the ConfigMap replaces the one its head mounts."""
    owner = infra.cluster or job.name
    files = _resource("v1", "ConfigMap", f"{owner}-job", owner, infra)
    files["data"] = {JOB_FILE: json.dumps(job.description, indent=1)}
    if job.code:
        files["binaryData"] = {CODE_FILE: base64.b64encode(job.code).decode()}
    submitter = {"name": "ray-job-submitter", "image": infra.image, "resources": _resources(Size(cpus=1, memory="1Gi"))}
    spec: Manifest = {
        "entrypoint": f"python -m {EntryPoint.KUBERNETES_ENTRY} {JOB_FOLDER} {job.digest}",
        "submitterPodTemplate": _pod(infra, job.name, "driver", submitter, restartPolicy="Never"),
    }
    rayjob = _resource("ray.io/v1", "RayJob", job.name, job.name, infra, is_queued=not infra.cluster)
    rayjob["metadata"]["annotations"] = {DIGEST: job.digest, "pawl/run-dir": job.description["run_dir"]}
    if infra.cluster:
        return [files, rayjob | {"spec": spec | {"clusterSelector": {"ray.io/cluster": infra.cluster}}}]
    # Each try gets a new cluster and the same run directory, and so continues the run.
    spec |= {"rayClusterSpec": _cluster_spec(owner, recipe, infra), "backoffLimit": infra.retries}
    spec["shutdownAfterJobFinishes"] = True
    if infra.queue and infra.queue.type == "kueue":
        spec["suspend"] = True
    return [files, rayjob | {"spec": spec}]


def cluster_manifests(recipe: Recipe, infra: Infrastructure) -> list[Manifest]:
    """Return a standing RayCluster, followed by its daemons and the service of the policy's endpoint."""
    assert infra.cluster is not None
    name = infra.cluster
    cluster = _resource("ray.io/v1", "RayCluster", name, name, infra, is_queued=True)
    spec = _cluster_spec(name, recipe, infra)
    cluster["metadata"]["annotations"] = {SHAPE: shape_of(recipe), DIGEST: digest_of(spec)[:16]}
    manifests = [cluster | {"spec": spec}]
    for role, daemon in infra.daemons.items():
        manifests += _daemon(name, role, daemon, infra)
    if (endpoint := recipe.rollout.endpoint) and endpoint.host == "0.0.0.0":
        manifests.append(_service(name, "policy", "worker", endpoint.port, infra, clusterIP="None"))
    return manifests


def _cluster_spec(owner: str, recipe: Recipe, infra: Infrastructure) -> Manifest:
    """Return a RayCluster's spec. The head runs only the driver: it offers no cores, so no worker is placed on it."""
    nodes, gpus = recipe.resources.nodes, int(recipe.resources.gpus_per_node)
    usual = Size(cpus=_CPUS_PER_GPU * gpus, memory=f"{_GIB_PER_GPU * gpus}Gi") if gpus else Size(cpus=8, memory="32Gi")
    size = infra.worker or usual
    extra = infra.extra_resources | ({infra.gpu_resource: str(gpus)} if gpus else {})
    head = _with_storage(infra, owner, "head", {"name": "ray-head", "resources": _resources(infra.head)})
    head["spec"]["volumes"].append({"name": "job", "configMap": {"name": f"{owner}-job", "optional": True}})
    head["spec"]["containers"][0]["volumeMounts"].append({"name": "job", "mountPath": JOB_FOLDER, "readOnly": True})
    workers = {
        "groupName": "workers",
        **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), nodes),
        "rayStartParams": {"num-cpus": str(size.cpus), "num-gpus": str(gpus)},
        "template": _with_storage(infra, owner, "worker", {"name": "ray-worker", "resources": _resources(size, extra)}),
    }
    return {
        "rayVersion": version("ray"),
        **({"authOptions": {"mode": "token"}} if infra.ray_auth else {}),
        "headGroupSpec": {"rayStartParams": {"num-cpus": "0", "num-gpus": "0"}, "template": head},
        "workerGroupSpecs": [workers],
    }


def _daemon(cluster: str, role: str, daemon: Daemon, infra: Infrastructure) -> list[Manifest]:
    container = {
        "name": role,
        "image": daemon.image or infra.image,
        "command": [*map(_literal, daemon.command)],
        "ports": [{"containerPort": daemon.port}],
        "readinessProbe": {"tcpSocket": {"port": daemon.port}},
        "resources": _resources(daemon.size),
    }
    settings = infra.model_copy(update={"env": infra.env | daemon.env, "queue": None})
    template = _with_storage(settings, cluster, f"daemon-{role}", container)
    spec = {"replicas": 1, "selector": {"matchLabels": {OWNER: cluster, ROLE: f"daemon-{role}"}}, "template": template}
    deployment = _resource("apps/v1", "Deployment", f"{cluster}-{role}", cluster, infra) | {"spec": spec}
    return [deployment, _service(cluster, role, f"daemon-{role}", daemon.port, infra)]


def _service(cluster: str, name: str, role: str, port: int, infra: Infrastructure, **more: str) -> Manifest:
    spec = {"selector": {OWNER: cluster, ROLE: role}, "ports": [{"port": port}], **more}
    return _resource("v1", "Service", f"{cluster}-{name}", cluster, infra) | {"spec": spec}


def _with_storage(infra: Infrastructure, owner: str, role: str, container: Manifest) -> Manifest:
    """Return a pod template that has the volumes, variables and secrets of the infrastructure file."""
    volumes = [
        ("storage", infra.storage.path, False, {"persistentVolumeClaim": {"claimName": infra.storage.claim}}),
        ("shared-memory", "/dev/shm", False, {"emptyDir": {"medium": "Memory"}}),
        *((f"volume-{index}", x.path, x.read_only, x.source) for index, x in enumerate(infra.volumes)),
    ]
    values = NO_TELEMETRY | {"HF_HOME": f"{infra.storage.path}/huggingface"} | infra.env
    variables = [{"name": name, "value": _literal(x)} for name, x in values.items() if name not in infra.secrets]
    secrets = [{"name": name, "valueFrom": {"secretKeyRef": x.model_dump()}} for name, x in infra.secrets.items()]
    mounts = [{"name": name, "mountPath": path, "readOnly": read_only} for name, path, read_only, _ in volumes]
    container = {"image": infra.image, "env": [*variables, *secrets], "volumeMounts": mounts} | container
    sources = [source | {"name": name} for name, _, _, source in volumes]
    return _pod(infra, owner, role, container, volumes=sources, terminationGracePeriodSeconds=_SAVING_SECONDS)


def _pod(infra: Infrastructure, owner: str, role: str, container: Manifest, **more: Any) -> Manifest:
    kai = infra.queue.name if infra.queue and infra.queue.type == "kai" else None
    spec = {
        "containers": [container],
        "imagePullSecrets": [{"name": name} for name in infra.image_pull_secrets],
        "serviceAccountName": infra.service_account,
        "securityContext": infra.security_context,
        "nodeSelector": infra.node_selector,
        "tolerations": infra.tolerations,
        "schedulerName": "kai-scheduler" if kai else None,
        **more,
    }
    labels = infra.labels | {OWNER: owner, ROLE: role} | ({"kai.scheduler/queue": kai} if kai else {})
    return {"metadata": {"labels": labels}, "spec": {key: value for key, value in spec.items() if value}}


def _resource(api: str, kind: str, name: str, owner: str, infra: Infrastructure, is_queued: bool = False) -> Manifest:
    labels = infra.labels | {"app.kubernetes.io/managed-by": "pawl", OWNER: owner}
    if is_queued and (queue := infra.queue):
        labels["kueue.x-k8s.io/queue-name" if queue.type == "kueue" else "kai.scheduler/queue"] = queue.name
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name, "namespace": infra.namespace, "labels": labels}}


def _resources(size: Size, extra: dict[str, str] | None = None) -> Manifest:
    return {kind: {"cpu": str(size.cpus), "memory": size.memory, **(extra or {})} for kind in ("requests", "limits")}


def _literal(text: str) -> str:
    """Escape `$`. Kubernetes would otherwise replace $(NAME) with that variable's value, even a secret one."""
    return text.replace("$", "$$")
