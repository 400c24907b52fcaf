import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from pawl.components.core.home import credential, credential_file, private_folder
from pawl.components.errors import InputError


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("PAWL_HOME", str(tmp_path / "home"))
    before = os.umask(0)
    yield tmp_path / "home"
    os.umask(before)


def test_first_uses_at_once_agree_on_one_private_credential(home):
    with ThreadPoolExecutor(16) as pool:
        (made,) = set(pool.map(credential, ["one"] * 16))
    assert credential_file("one").read_text() == made != credential("another")
    assert (mode(home), mode(credential_file("one").parent), mode(credential_file("one"))) == (0o700, 0o700, 0o600)


def test_an_emptied_credential_is_made_anew(home):
    first = credential("one")
    credential_file("one").write_text("\n")
    assert credential("one") not in ("", first)


def test_an_open_home_of_an_earlier_release_is_closed(home):
    for name in ("prefect", "mlflow"):
        (home / name).mkdir(parents=True)
    assert (mode(private_folder("prefect")), mode(home)) == (0o700, 0o700)


def test_a_folder_of_other_things_keeps_its_mode_and_pawls_part_is_closed(home):
    for name in ("datasets", "prefect", "mlflow"):
        (home / name).mkdir(0o755, parents=True)
    private_folder("prefect")
    assert [mode(home / name) for name in (".", "datasets", "prefect")] == [0o777, 0o755, 0o700]


def test_another_accounts_folder_is_refused(home, monkeypatch):
    credential("one")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(InputError, match="belongs to another account"):
        credential("one")


def test_a_home_that_is_a_file_is_refused(home):
    home.touch()
    with pytest.raises(InputError, match="Set PAWL_HOME"):
        credential("one")
