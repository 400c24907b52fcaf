"""A real Kubernetes API server on loopback. No operator or kubelet runs, so nothing acts on what it holds."""

import contextlib
import json
import os
import secrets
import subprocess
from pathlib import Path

from tests.runs import eventually, free_port
from tests.servers import background, conda_programs

DEFINITIONS = Path(os.environ.get("KUBERAY_CRDS") or Path(__file__).parents[2] / "shared/data/kuberay-crds")


def programs():
    return conda_programs("kubernetes", "kubernetes-server", "kubernetes-client", "etcd", "docker-compose")


@contextlib.contextmanager
def api_server(folder):
    """Yields the variables that point kubectl at it."""
    tools, token = programs(), secrets.token_hex(16)
    store, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    (folder / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key.pem", "2048"], check=True, capture_output=True)
    etcd = [
        tools / "etcd",
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
    ]
    etcd += [
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    ]
    flags = {
        "etcd-servers": store,
        **dict.fromkeys(("bind-address", "advertise-address"), "127.0.0.1"),
        "secure-port": port,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        **dict.fromkeys(("service-account-key-file", "service-account-signing-key-file"), folder / "key.pem"),
        "service-account-issuer": "https://127.0.0.1",
        "service-cluster-ip-range": "10.96.0.0/24",
        "endpoint-reconciler-type": "none",
        "disable-admission-plugins": "ServiceAccount",
    }
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {"apiVersion": "v1", "kind": "Config", "current-context": "test"}
    config |= {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
    }
    config["contexts"] = [{"name": "test", "context": {"cluster": "test", "user": "test"}}]
    (folder / "config").write_text(json.dumps(config))
    variables = {
        "KUBECONFIG": str(folder / "config"),
        "KUBECACHEDIR": str(folder / "cache"),
        "PATH": f"{tools}:{os.environ['PATH']}",
    }

    def kubectl(*arguments):
        return subprocess.run(
            [tools / "kubectl", *arguments], env=os.environ | variables, capture_output=True, text=True
        )

    command = [tools / "kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())]
    with background(etcd, folder / "etcd.log"), background(command, folder / "api.log") as server:
        eventually(lambda: server.poll() is not None or not kubectl("get", "--raw=/readyz").returncode)
        assert server.poll() is None, (folder / "api.log").read_text()
        created = kubectl("create", f"--filename={DEFINITIONS}")
        assert not created.returncode, created.stderr
        eventually(lambda: not kubectl("get", "rayjobs,rayclusters").returncode)
        yield variables
        server.kill()
