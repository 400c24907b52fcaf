"""Real servers on loopback for the tests that need them."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.runs import eventually, free_port


@contextlib.contextmanager
def background(command, log, **options):
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, **options)
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(45)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def sign_in(page, link):
    page.goto(link, wait_until="commit")
    page.wait_for_url(lambda url: "sign-in" not in url)


@contextlib.contextmanager
def seaweedfs(folder):
    """Yields the variables that point boto3 at it."""
    weed = os.environ.get("WEED") or shutil.which("weed")
    assert weed, "install SeaweedFS, or name its program in WEED"
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3", "-s3.port.iceberg=0"]
    flags += ["-master.volumeSizeLimitMB=64", "-volume.max=30", "-volume.preStopSeconds=0", "-volume.minFreeSpace=0"]
    flags += [f"-filer.localSocket={folder}/filer", f"-s3.localSocket={folder}/s3"]
    keys = {"AWS_ACCESS_KEY_ID": "pawl-test", "AWS_SECRET_ACCESS_KEY": "only-on-loopback"}
    command = [weed, "server", f"-dir={folder}", *flags, *(f"-{name}={port}" for name, port in ports.items())]
    with background(command, folder / "log", cwd=folder, env=os.environ | keys) as server:
        eventually(lambda: listens(ports["s3.port"]) or server.poll() is not None)
        assert server.poll() is None, (folder / "log").read_text()
        yield keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}", "AWS_DEFAULT_REGION": "us-east-1"}
        server.kill()


@contextlib.contextmanager
def postgresql():
    """Yields its URL for Prefect."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    assert initdb, "install PostgreSQL"
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        options, data = {"user": user, "cwd": folder}, f"{folder}/data"
        subprocess.run([initdb, "-U", "pawl", "-A", "trust", "-E", "UTF8", data], check=True, **options)
        command = [Path(initdb).with_name("postgres"), "-D", data, "-h", "127.0.0.1", "-p", str(port), "-k", folder]
        with background(command, Path(folder, "log"), **options):
            eventually(lambda: "ready to accept" in Path(folder, "log").read_text())
            yield f"postgresql+asyncpg://pawl@127.0.0.1:{port}/postgres"


def conda_programs(name, *packages):
    """The folder with their programs, beside the engines' environments. It is made if need be."""
    from tests.external_engines import ENVIRONMENTS

    if not (ENVIRONMENTS / name / "conda-meta").is_dir():
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", ENVIRONMENTS / name, "-c", "conda-forge", *packages], check=True
        )
    return ENVIRONMENTS / name / "bin"
