"""The schema of the infrastructure file, which holds all that a Kubernetes job needs besides its recipe."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError, model_validator

from pawl.components.core.secret_checks import require_no_secret
from pawl.components.core.text import read_text
from pawl.components.errors import InputError
from pawl.components.recipe.yaml_text import MAX_CHARACTERS, parse_yaml
from pawl.components.secrets import SECRET_NAME, URL_WITH_PASSWORD

PREFIX = "infra."
_SWITCHES = ("0", "1", "true", "false")
_WITH_DOTTED_KEYS = ("labels.", "node_selector.", "extra_resources.")
_MESSAGES = {"extra_forbidden": "unknown key", "missing": "it is required"}  # By pydantic's error type.
_TAKEN_NAMES = {"policy", "head-svc", "serve-svc", "driver", "head", "worker"}
# KubeRay adds to a cluster's name, and the result must be a DNS label.
Label = Annotated[str, StringConstraints(pattern=r"^[a-z]([-a-z0-9]*[a-z0-9])?$", max_length=40)]
Name = Annotated[str, StringConstraints(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]
Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Text = Annotated[str, BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value)]
Folder = Annotated[str, StringConstraints(pattern=r"^/[^:]+$")]
Quantity = Annotated[str, StringConstraints(pattern=r"^[0-9]+(\.[0-9]+)?([KMGT]i|[kMGT])?$")]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Storage(_Section):
    claim: Name  # The claim must be ReadWriteMany.
    path: Folder = "/mnt/pawl"


class Volume(_Section):
    path: Folder
    source: dict[str, Any]  # As in a pod's `volumes`, such as {persistentVolumeClaim: {claimName: data}}.
    read_only: bool = False


class SecretKey(_Section):
    name: Name
    key: str


class Queue(_Section):
    type: Literal["kueue", "kai"]
    name: Name


class Size(_Section):
    cpus: int = Field(ge=1)
    memory: Quantity


class Code(_Section):
    """How the project reaches the pods: uploaded with the job, or already at `path`."""

    source: Literal["upload", "path"] = "upload"
    path: Folder | None = None  # In the image or on a volume.


class Daemon(_Section):
    """A long-running server beside a standing cluster, such as an environment's or a judge's."""

    command: list[str] = Field(min_length=1)
    port: int = Field(ge=1, le=65_535)
    image: str | None = None
    env: dict[Variable, Text] = {}
    size: Size = Size(cpus=1, memory="4Gi")


class Infrastructure(_Section):
    namespace: Name
    image: str = Field(pattern=r"^\S+$")
    storage: Storage
    context: str | None = None
    cluster: Label | None = None
    image_pull_secrets: list[Name] = []
    service_account: Name | None = None
    security_context: dict[str, Any] = {"fsGroup": 10001, "fsGroupChangePolicy": "OnRootMismatch"}  # The image's user.
    volumes: list[Volume] = []
    env: dict[Variable, Text] = {}
    secrets: dict[Variable, SecretKey] = {}
    labels: dict[str, Text] = {}
    node_selector: dict[str, Text] = {}
    tolerations: list[dict[str, Any]] = []
    queue: Queue | None = None
    head: Size = Size(cpus=4, memory="16Gi")
    worker: Size | None = None  # The default grows with a node's GPUs.
    extra_resources: dict[str, Quantity] = {}  # Each worker requests these, such as {rdma/ib: 1}.
    gpu_resource: str = "nvidia.com/gpu"
    code: Code = Code()
    retries: int = Field(20, ge=0)
    ray_auth: bool = True
    daemons: dict[Annotated[Label, StringConstraints(max_length=20)], Daemon] = {}

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        for name, value in chain(self.env.items(), *(daemon.env.items() for daemon in self.daemons.values())):
            if (SECRET_NAME.search(name) and value not in _SWITCHES) or URL_WITH_PASSWORD.search(value):
                raise ValueError(f"env.{name} looks like a secret. Keep it in a Secret, and name that under secrets")
        if taken := _TAKEN_NAMES & self.daemons.keys():
            raise ValueError(f"a daemon cannot be called {min(taken)}")
        if self.daemons and not self.cluster:
            raise ValueError("daemons belong to a standing cluster: give it a name under cluster")
        if (self.code.source == "path") != (self.code.path is not None):
            raise ValueError("code.path goes with code.source path")
        paths = [self.storage.path, "/dev/shm", *(volume.path for volume in self.volumes)]
        if len(set(paths)) < len(paths):
            raise ValueError("two volumes have the same path; /dev/shm has one already")
        return self


def load_infrastructure(path: Path, overrides: Sequence[str] = ()) -> Infrastructure:
    """Read and validate an infrastructure file, after applying overrides of the form `infra.key=value`."""
    text = read_text(path, MAX_CHARACTERS)
    require_no_secret("\n".join([text, *overrides]), str(path))
    raw = parse_yaml(text, str(path))
    if not isinstance(raw, dict):
        raise InputError(f"{path}: it must be a mapping of keys, such as namespace, image and storage")
    for override in overrides:
        key, equals, value = override.removeprefix(PREFIX).partition("=")
        if not equals:
            raise InputError(f"{override!r} is not an override: write infra.key=value")
        section, (*parents, last) = raw, key.split(".", 1 if key.startswith(_WITH_DOTTED_KEYS) else -1)
        for name in parents:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section = section[name]
        section[last] = parse_yaml(value, f"override {PREFIX}{key}")
    try:
        return Infrastructure.model_validate(raw)
    except ValidationError as error:
        raise InputError("\n".join(f"{path}: {_describe(detail)}" for detail in error.errors())) from None


def _describe(detail: Any) -> str:
    message = _MESSAGES.get(detail["type"], detail["msg"]).removeprefix("Value error, ")
    return f"{'.'.join(map(str, detail['loc']))}: {message}" if detail["loc"] else message
