"""`PAWL_HOME`, where services and caches keep their state, and the credentials that are kept there."""

import os
import secrets
import stat
from pathlib import Path

from pawl.components.core import files, locks
from pawl.components.errors import InputError, is_disk_full

_CREDENTIALS = "credentials"
_PAWL_FOLDERS = {_CREDENTIALS, "engines", "mlflow", "models", "prefect", "scans", "teachers"}
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def pawl_home() -> Path:
    """Return the path of `PAWL_HOME`. To write there, use `private_folder`."""
    return Path(os.environ.get("PAWL_HOME") or "~/.pawl").expanduser().absolute()


def private_folder(name: str) -> Path:
    """Return a folder in the home that only this account can enter, making it if need be.

    The home itself is made private too, unless it has other uses, as `/scratch` or a project's folder does.
    """
    home, folder = pawl_home(), pawl_home() / name
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)
        if _is_dedicated_to_pawl(home):
            _make_private(home)
        folder.mkdir(0o700, exist_ok=True)
        if folder.stat().st_uid != os.geteuid():
            raise InputError(f"{folder} belongs to another account. Set PAWL_HOME to a folder of your own.")
        _make_private(folder)
        if folder.stat().st_mode & _OTHERS:
            raise InputError(f"The file system cannot keep {folder} private. Set PAWL_HOME to a folder elsewhere.")
    except OSError as error:
        if is_disk_full(error):
            raise
        raise InputError(f"Cannot make {folder}: {error.strerror}. Set PAWL_HOME to a folder of your own.") from None
    return folder


def credential_file(service: str) -> Path:
    """Return the path of the file that holds a service's credential and nothing else."""
    return pawl_home() / _CREDENTIALS / service


def credential(service: str, prefix: str = "") -> str:
    """Return a service's credential. The first call creates it, as `prefix` and 48 random hexadecimal digits."""
    path = credential_file(service)
    with locks.lock(private_folder(_CREDENTIALS) / ".lock"):
        if not path.exists() or not path.read_text().strip():
            files.write_atomically(path, f"{prefix}{secrets.token_hex(24)}".encode())
        _make_private(path)
        return path.read_text().strip()


def _is_dedicated_to_pawl(home: Path) -> bool:
    status = home.stat()
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX:  # The sticky bit marks a folder such as /tmp.
        return False
    return home.name == ".pawl" or all(entry.name in _PAWL_FOLDERS for entry in home.iterdir())


def _make_private(path: Path) -> None:
    if (mode := stat.S_IMODE(path.stat().st_mode)) & _OTHERS:
        path.chmod(mode & ~_OTHERS)
