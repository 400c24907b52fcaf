"""Runs on two nodes that share the run directory and nothing else. The second cannot see the project."""

import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

import pytest

from tests.hosts import Host, can_make_hosts
from tests.runs import PAWL, assert_same_run, finished_stages, read_lines, write_recipe
from tests.tiny import CHAT_TEMPLATE, toy_recipe

pytestmark = pytest.mark.cluster

HEAD, SECOND = "10.77.0.1", "10.77.0.2"
# So that Ray gives a silent node up within seconds.
IMPATIENT = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "3000"}
PREFECT = """
import time
from pawl.infra.process.environment import prepare_environment
prepare_environment()
from pawl.infra.services.prefect_server import local_prefect
with local_prefect():
    time.sleep(3600)
"""
REWARD = """
import socket
from pathlib import Path
import helper

def score(prompt, completion, row):
    from lib.late import count
    Path(f"/tmp/shared/graded-{helper.VERSION}-{socket.gethostname()}").touch()
    return count(completion, row["digit"]) / int(Path(__file__).with_name("divisor.txt").read_text())
"""
# It can hold the second node's ranks in the middle of an update, while the first node's wait for their gradients.
LOSS = """
import socket, time
from pathlib import Path
import torch.distributed as dist

def loss(logprobs, old_logprobs, batch):
    Path(f"/tmp/shared/rank-{dist.get_rank()}-{socket.gethostname()}").touch()
    hold = Path("/tmp/shared/hold")
    if socket.gethostname() == "second" and hold.exists() and list(Path("/tmp/shared").glob(hold.read_text())):
        hold.rename(hold.with_name("held"))
        time.sleep(3600)
    return -(logprobs - old_logprobs).exp() * batch.columns["advantages"]
"""


def write_project(folder):
    recipe = toy_recipe(folder)
    (folder / "lib").mkdir()
    files = {"reward.py": REWARD, "helper.py": "VERSION = 1", "lib/late.py": "count = str.count", "divisor.txt": "3"}
    for name, text in (files | {"maths.py": LOSS, "chat.jinja": CHAT_TEMPLATE}).items():
        (folder / name).write_text(text)
    recipe["model"] |= {"name": "model", "chat_template": "chat.jinja"}
    recipe["data"] = {"train": "train.jsonl", "validation": "validation.jsonl"}
    recipe["environment"] |= {"function": "reward.py:score", "workers": 2}
    recipe["algorithm"] = {"loss": {"function": "maths:loss"}}  # By module name, from the current folder.
    recipe["rollout"]["prompts_per_step"] = 8
    recipe["resources"]["nodes"] = 2
    write_recipe(folder, recipe | {"checkpoint": {"every": 2}, "logging": {"register": False}})


class Cluster:
    def __init__(self, root, stack):
        self.shared, self.project = root / "shared", root / "project"
        self.shared.mkdir()
        self.project.mkdir()
        mounts, variables = {"/tmp/shared": self.shared}, {"RAY_AUTH_TOKEN": uuid4().hex} | IMPATIENT
        self.head = stack.enter_context(Host("head", HEAD, root, mounts | {"/tmp/project": self.project}, variables))
        self.second = stack.enter_context(Host("second", SECOND, root, mounts, variables))
        self.head.connect(self.second)
        self.head.boot()
        self.head.start(sys.executable, "-c", PREFECT)  # Runs join it, so that it starts once.
        head = self.head.start(*PAWL, "node", "head", "--address", HEAD, "--cpus", 1)
        write_project(self.project)
        head.until_it_says("is up")
        self.boot_second()

    def boot_second(self):
        self.second.boot()
        self.second.start(*PAWL, "node", "join", HEAD, "--address", SECOND, "--cpus", 1).until_it_says("is up")

    def train(self, run_dir):
        command = *PAWL, "train", "recipe.yaml", "--run-dir", run_dir
        return self.head.start(*command, folder="/tmp/project", RAY_ADDRESS=f"{HEAD}:6379")

    def hold_in_step(self, job, step):
        (self.shared / "held").unlink(missing_ok=True)
        (self.shared / "hold").write_text(f"broken/journal/step-{step:06d}/pack-*")
        job.until((self.shared / "held").exists)

    def marks(self, kind):
        return {path.name for path in self.shared.glob(f"{kind}-*")}


@pytest.fixture(scope="module")
def nodes(request):
    if not can_make_hosts():
        pytest.skip("needs iproute2, util-linux, and the right to make network, mount and process namespaces")
    root = Path(tempfile.mkdtemp(prefix="pawl-hosts-", dir="/tmp"))  # Where each host's own /tmp hides it.
    with ExitStack() as stack:
        yield Cluster(root, stack)
    if not request.session.testsfailed:  # Otherwise its logs are wanted.
        shutil.rmtree(root)


@pytest.fixture(scope="module")
def unbroken(nodes):
    job = nodes.train("/tmp/shared/unbroken")
    assert job.status() == 0, job.output
    return nodes.shared / "unbroken"


def test_code_template_and_model_reach_a_node_that_cannot_see_them(nodes, unbroken):
    assert b"project" not in nodes.second.run("ls", "/tmp")
    assert nodes.marks("graded") >= {"graded-1-head", "graded-1-second"}
    assert nodes.marks("rank") == {"rank-0-head", "rank-1-second"}
    steps = read_lines(unbroken / "metrics.jsonl")[1:]
    assert all(line["train/grad_norm"] > 0 and not line["train/grader_errors"] for line in steps)
    assert not (unbroken / ".shipped").exists()


def test_neither_node_looks_beyond_the_cluster(nodes, unbroken):
    assert (nodes.head.attempts_to_leave(), nodes.second.attempts_to_leave()) == (0, 0)


def test_a_node_that_dies_is_waited_for_and_the_run_ends_as_an_unbroken_one(nodes, unbroken):
    run_dir, finished = nodes.shared / "broken", {}

    def nothing_was_done_again():
        stages = {
            x: at for stage in ("generate", "score", "advantage") for x, at in finished_stages(run_dir, stage).items()
        }
        return all(finished.setdefault(entry, at) == at for entry, at in stages.items())

    job = nodes.train("/tmp/shared/broken")
    nodes.hold_in_step(job, 2)
    assert nothing_was_done_again() and len(finished) == 6
    nodes.second.cut_off()
    nodes.second.kill()
    job.until_it_says(f"Lost node {SECOND}. Recovering (1 of 5)")
    job.until_it_says("Waiting for a node to join")
    nodes.boot_second()

    nodes.hold_in_step(job, 4)
    assert "Replayed step 1." in job.output
    assert nothing_was_done_again() and len(finished) == 12
    nodes.second.kill()  # Now its peers get resets, long before Ray has given the node up.
    job.until(lambda: job.output.count("Waiting for a node to join") == 2)
    assert "Lost a worker" not in job.output
    job.send_signal(signal.SIGINT)
    assert (job.status(), "Traceback" in job.output) == (75, False), job.output

    # Mended, as far as its hash can tell, while giving the same rewards. The last validation is still to be graded.
    (nodes.project / "helper.py").write_text("VERSION = 2")
    sampled = finished_stages(run_dir, "generate")
    nodes.boot_second()
    job = nodes.train("/tmp/shared/broken")
    assert job.status() == 0, job.output
    assert nodes.marks("graded") >= {"graded-2-head", "graded-2-second"}
    assert finished_stages(run_dir, "generate").items() <= sampled.items()
    assert_same_run(run_dir, unbroken)


def test_a_run_directory_that_a_node_cannot_see_is_refused(nodes):
    job = nodes.train("/tmp/private")
    assert (job.status(), f"Node {SECOND} cannot see /tmp/private." in job.output) == (2, True), job.output


def test_a_node_with_another_token_is_refused(nodes):
    job = nodes.second.start(*PAWL, "node", "join", HEAD, "--address", SECOND, RAY_AUTH_TOKEN="another")
    assert (job.status(), f"Cannot join {HEAD}:6379" in job.output) == (2, True), job.output
