"""Jobs and standing clusters against a real API server, and the job's entry point against a local Ray cluster."""

import base64
import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest
import yaml

from pawl import pipelines
from pawl.cli.main import main
from pawl.components.errors import InputError, PawlError
from pawl.pipelines import kubernetes
from tests import kubernetes as servers
from tests.runs import eventually, read_lines

AWKWARD = """it's a "run" $(touch pwned) `id` ${HF_TOKEN} $(HF_TOKEN)"""
TOKEN = "hf_" + "t0ken" * 6
INFRA = {
    "namespace": "default",
    "image": "registry.invalid/pawl:1",
    "storage": {"claim": "shared"},
    "volumes": [{"path": "/data sets", "source": {"nfs": {"server": "nfs.invalid", "path": "/"}}, "read_only": True}],
    "env": {"NOTE": AWKWARD, "HF_HUB_DISABLE_IMPLICIT_TOKEN": False},
    "secrets": {"HF_TOKEN": {"name": "hub", "key": "token"}},
    "node_selector": {"pool": "h100"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}],
    "extra_resources": {"rdma/ib": 1},
}
STANDING = "infra.cluster=lab", "infra.daemons=" + json.dumps({"gym": {"command": ["serve", AWKWARD], "port": 8100}})
LARGE = "grpo-30b-moe-32gpu"
on_a_server = pytest.mark.kubernetes


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "my project").mkdir()
    (folder / "infra.yaml").write_text(yaml.safe_dump(INFRA))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    return folder


@pytest.fixture(scope="module")
def server_variables(tmp_path_factory):
    if not servers.DEFINITIONS.is_dir():
        pytest.skip("set KUBERAY_CRDS to a folder with KubeRay's definitions of RayJob and RayCluster")
    with servers.api_server(tmp_path_factory.mktemp("kubernetes")) as variables:
        yield variables


@pytest.fixture
def kubectl(server_variables, monkeypatch):
    for name, value in server_variables.items():
        monkeypatch.setenv(name, value)

    def kubectl(*arguments, given=None):
        return subprocess.run(
            ["kubectl", *arguments], input=json.dumps(given), capture_output=True, text=True, check=True
        ).stdout

    claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    kubectl(
        "apply",
        "-f-",
        given={"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "shared"}, "spec": claim},
    )
    kubectl("apply", "-f-", given={"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "hub"}})
    yield kubectl
    kubectl("delete", "rayjobs,rayclusters,deployments,services,configmaps", "--selector=pawl/owner")


def set_status(kubectl, name, **status):
    """As the operator would."""
    kubectl(
        "patch", "rayjob", name, "--subresource=status", "--type=merge", f"--patch={json.dumps({'status': status})}"
    )


def test_workers_follow_the_recipe_and_text_and_tokens_stay_out_of_commands(capsys):
    assert main(["k8s", "run", LARGE, f"data.system_prompt={AWKWARD}", "--name", AWKWARD, "--dry-run"]) == 0
    files, job = yaml.safe_load_all(printed := capsys.readouterr().out)
    (workers,) = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    container = workers["template"]["spec"]["containers"][0]
    assert (workers["replicas"], container["resources"]["limits"]["nvidia.com/gpu"]) == (4, "8")
    assert json.loads(files["data"]["job.json"])["recipe"]["data"]["system_prompt"] == AWKWARD
    assert shlex.join(job["spec"]["entrypoint"].split()) == job["spec"]["entrypoint"] and TOKEN not in printed
    variables = {variable.pop("name"): variable for variable in container["env"]}
    assert variables["HF_TOKEN"] == {"valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}
    assert variables["NOTE"]["value"] == AWKWARD.replace("$", "$$")  # Which Kubernetes turns back.


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["infra.imag=x"], "imag: unknown key"),
        (["infra.storage=null"], "storage"),
        (["infra.env={WANDB_API_KEY: abc}"], "looks like a secret"),
        (["infra.env={URL: 'http://me:pw@host'}"], "looks like a secret"),
        ([f"infra.labels={{a: {TOKEN}}}"], "holds the value of HF_TOKEN"),
        ([f"data.system_prompt={TOKEN}"], "holds the value of HF_TOKEN"),
        (["data.train=https://me:pw@host.invalid/rows.jsonl"], "URL with a password"),
        ([STANDING[0], "infra.daemons={policy: {command: [a], port: 1}}"], "cannot be called policy"),
        ([STANDING[1]], "belong to a standing cluster"),
        (["resources.gpus_per_node=auto"], "must ask for a number"),
        ([f"data.train={__file__}"], "neither in the project"),
    ],
)
def test_bad_input_is_refused_without_showing_a_token(overrides, message):
    with pytest.raises(InputError, match=message) as raised:
        kubernetes.run(LARGE, *overrides, dry_run=True)
    assert TOKEN not in str(raised.value)


def uploaded(*overrides):
    code = kubernetes.run("quickstart", "resources.gpus_per_node=0", *overrides, dry_run=True)[0]["binaryData"]
    with tarfile.open(fileobj=io.BytesIO(base64.b64decode(code["code.tar.gz"]))) as archive:
        return set(archive.getnames()) - {"infra.yaml"}


def test_git_ignored_files_are_uploaded_only_if_the_recipe_names_them(project):
    named = ["data/a.jsonl", "data/more/b.jsonl", "held/c.jsonl", "model/config.json", "private.py"]
    for name in (*named, "secrets.env", "account.json", "data/secrets.env", "model/secrets.env", "notes.txt"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text("{}")
    (project / ".gitignore").write_text("*.env\naccount.json\n*.jsonl\nmodel/\nprivate.py")
    assert uploaded() == {"notes.txt"}
    own = "environment={type: python, function: 'private:score'}"
    assert uploaded("data.train=data", "data.validation=held/*.jsonl", "model.name=model", own) == {*named, "notes.txt"}

    with pytest.raises(InputError, match=r"options name secrets\.env, which git ignores"):
        uploaded("environment={type: agent, function: 'private:run', options: {file: secrets.env}}")
    (project / "reward.py").write_text("from private import score")
    with pytest.raises(InputError, match=r"reward\.py imports .*private\.py, which git ignores"):
        uploaded("environment={type: python, function: 'reward.py:score'}")


def test_a_project_is_not_uploaded_with_a_token_or_too_much_in_it(project):
    (project / ".env").write_text(f"HF_TOKEN={TOKEN}")
    kubernetes.run(LARGE, dry_run=True)
    (project / "notes.txt").write_text(f"use {TOKEN}")
    with pytest.raises(InputError, match=r"notes\.txt holds the value of HF_TOKEN"):
        kubernetes.run(LARGE, dry_run=True)
    (project / "notes.txt").write_bytes(os.urandom(800_000))
    with pytest.raises(InputError, match=r"too large to upload; its largest file is notes\.txt"):
        kubernetes.run(LARGE, dry_run=True)
    assert "binaryData" not in kubernetes.run(LARGE, "infra.code={source: path, path: /work}", dry_run=True)[0]


@on_a_server
@pytest.mark.parametrize(
    "overrides", [(), ("infra.queue={type: kueue, name: a}",), ("infra.queue={type: kai, name: a}",), STANDING]
)
def test_the_server_accepts_each_kind_of_job_and_every_pod_in_it(kubectl, project, overrides):
    (project / "blob").write_bytes(os.urandom(690_000))
    made = kubernetes.check(LARGE, "rollout.endpoint.host=0.0.0.0", *overrides, name=AWKWARD)
    assert not kubectl("get", "rayjobs,rayclusters,configmaps", "--selector=pawl/owner", "--output=name")

    def templates(value):
        if isinstance(value, dict) and "containers" in value.get("spec", {}):
            yield value
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            yield from templates(item)

    found = list(templates(made))
    assert len(found) >= 3
    for template in found:  # The definitions give a pod's fields, but not the rules among them.
        pod = template | {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | {"name": "pod"}}
        kubectl("create", "--dry-run=server", "--validate=strict", "-f-", given=pod)


@on_a_server
def test_what_the_server_or_the_namespace_lacks_is_named(kubectl):
    with pytest.raises(InputError, match="operater"):
        kubernetes.check(LARGE, "infra.tolerations=[{operater: Exists}]")
    with pytest.raises(InputError, match="no persistentvolumeclaim absent and no secret pull"):
        kubernetes.run(LARGE, "infra.storage.claim=absent", "infra.image_pull_secrets=[pull]")


@on_a_server
def test_a_job_s_life(kubectl, capsys):
    def uid():
        return json.loads(kubectl("get", "rayjob", name, "--output=json"))["metadata"]["uid"]

    name = kubernetes.run(LARGE, name=AWKWARD)[-1]["metadata"]["name"]
    first = uid()
    set_status(kubectl, name, jobDeploymentStatus="Running", failed=1)
    kubernetes.run(LARGE, name=AWKWARD)
    assert main(["k8s", "status", AWKWARD, "--json"]) == 0 and uid() == first
    (found,) = json.loads(capsys.readouterr().out)
    assert (found["state"], found["failed_tries"], found["run_dir"]) == ("Running", 1, f"/mnt/pawl/runs/{name}")
    with pytest.raises(InputError, match="under way with another recipe"):
        kubernetes.run(LARGE, "train.steps=7", name=AWKWARD)
    with pytest.raises(InputError, match="operater"):
        kubernetes.run(LARGE, "infra.tolerations=[{operater: Exists}]", name=AWKWARD, replace=True)
    assert uid() == first
    with pytest.raises(InputError, match="has no driver pod"):
        kubernetes.logs(AWKWARD)

    set_status(kubectl, name, jobDeploymentStatus="Failed", message="no luck")
    with pytest.raises(PawlError, match="failed: no luck"):
        kubernetes.wait(AWKWARD)
    kubernetes.run(LARGE, name=AWKWARD)
    assert uid() != first and main(["k8s", "stop", AWKWARD]) == 0 and kubernetes.status() == []
    assert main(["k8s", "stop", AWKWARD]) == 2


@on_a_server
def test_a_standing_cluster_takes_one_job_at_a_time_and_goes_with_its_daemons(kubectl):
    def present():
        return kubectl("get", "rayclusters,deployments,services,configmaps", "-l=pawl/owner=lab", "-o=name").split()

    with pytest.raises(InputError, match="is not up"):
        kubernetes.run(LARGE, *STANDING)
    assert main(["k8s", "cluster", "up", LARGE, *STANDING]) == 0
    assert present() == ["raycluster.ray.io/lab", "deployment.apps/lab-gym", "service/lab-gym"]
    with pytest.raises(InputError, match="needs 32x8"):
        kubernetes.run("sft-235b-moe-256gpu", *STANDING)
    with pytest.raises(InputError, match="up with other settings"):
        kubernetes.cluster_up(LARGE, *STANDING, "infra.image=another")
    kubernetes.run(LARGE, *STANDING, name="first")
    with pytest.raises(InputError, match="first is under way"):
        kubernetes.run(LARGE, *STANDING, name="second")
    assert main(["k8s", "cluster", "down", STANDING[0]]) == 2
    kubernetes.cluster_up(LARGE, STANDING[0])
    assert present() == ["raycluster.ray.io/lab", "configmap/lab-job"]
    kubernetes.stop("first")
    assert main(["k8s", "cluster", "down", STANDING[0]]) == 0 and not present()


@on_a_server
def test_the_prefect_flow_submits_a_job_and_waits_for_it(kubectl, prefect_server):
    from pawl.infra.services.prefect_server import reporting_to
    from pawl.pipelines.deployments import on_kubernetes

    def operate():
        eventually(lambda: kubectl("get", "rayjobs", "--output=name"))
        set_status(kubectl, "flowing", jobDeploymentStatus="Complete", jobStatus="SUCCEEDED")

    (operator := threading.Thread(target=operate)).start()
    with reporting_to(prefect_server):
        assert on_kubernetes(LARGE, overrides=["infra.retries=3"], name="flowing", return_state=True).is_completed()
    operator.join()
    assert json.loads(kubectl("get", "rayjob", "flowing", "--output=json"))["spec"]["backoffLimit"] == 3


@on_a_server
@pytest.mark.usefixtures("prefect_server", "cluster")
def test_the_entry_point_trains_the_uploaded_project_and_a_second_try_continues_it(toy, project, tmp_path):
    import ray

    storage, mount, source = tmp_path / "storage", tmp_path / "mount", Path(toy["data"]["train"]).parent
    shutil.copytree(source / "model", storage / "model")
    for name in ("train.jsonl", "reward.py"):
        shutil.copy(source / name, project)
    recipe = toy | {
        "data": {"train": "train.jsonl", "system_prompt": AWKWARD},
        "environment": {"type": "python", "function": "reward.py:score"},
    }
    settings = f"model.name={storage}/model", f"infra.storage.path={storage}", "train.steps=12"
    files, job = kubernetes.run(recipe, *settings, name=AWKWARD, dry_run=True)
    shutil.rmtree(project)
    os.chdir(tmp_path)
    mount.mkdir()
    (mount / "job.json").write_text(files["data"]["job.json"])
    (mount / "code.tar.gz").write_bytes(base64.b64decode(files["binaryData"]["code.tar.gz"]))

    run_dir = Path(job["metadata"]["annotations"]["pawl/run-dir"])
    variables = os.environ | {
        "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    command = ["bash", "-c", job["spec"]["entrypoint"].replace("/etc/pawl-job", str(mount))]
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as first:
        eventually(lambda: first.poll() is not None or (run_dir / "rollouts/step-000002.jsonl").exists(), 300)
        first.kill()  # As when its node is taken away.
    sampled = (run_dir / "rollouts/step-000001.jsonl").stat().st_mtime_ns
    assert pipelines.status(run_dir)["step"] < 12
    second = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert second.returncode == 0, second.stderr
    assert [line["step"] for line in read_lines(run_dir / "metrics.jsonl")] == [*range(1, 13)]
    assert (run_dir / "rollouts/step-000001.jsonl").stat().st_mtime_ns == sampled
    assert yaml.safe_load((run_dir / "recipe.yaml").read_text())["data"]["system_prompt"] == AWKWARD
    assert (
        not list(tmp_path.rglob("pwned"))
        and not subprocess.run(["grep", "-rl", TOKEN, tmp_path, os.environ["PAWL_HOME"]], capture_output=True).stdout
    )


@on_a_server
def test_the_compose_file_needs_every_password_and_listens_on_loopback():
    command = [
        servers.programs() / "docker-compose",
        "-f",
        Path(kubernetes.__file__).parents[1] / "infra/containers/compose.yaml",
        "config",
        "--format=json",
    ]
    needed = dict.fromkeys(("POSTGRES_PASSWORD", "PREFECT_PASSWORD", "MLFLOW_PASSWORD", "MLFLOW_SECRET_KEY"), "chosen")
    for name in needed:
        lacking = subprocess.run(command, env=needed | {name: ""}, capture_output=True, text=True)
        assert lacking.returncode and name in lacking.stderr
    services = json.loads(subprocess.run(command, env=needed, capture_output=True, check=True).stdout)["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert services["prefect"]["environment"]["PREFECT_SERVER_API_AUTH_STRING"] == "pawl:chosen"


def test_serving_with_an_infrastructure_file_adds_a_deployment():
    from pawl.pipelines.commands.serve import _deployments

    found = {x.flow_name: x.parameters for x in _deployments([LARGE], [], None, "infra.yaml")}
    assert found["kubernetes"] == {"recipe": LARGE, "overrides": [], "infra": "infra.yaml"}
