"""Which of a project's files may leave the machine, against git's own answer."""

import subprocess

import pytest

from pawl.components.core.home import credential
from pawl.components.runs.project_files import project_files

RULES = {
    ".gitignore": "*.env\n!public.env\n/top.txt\nbuild/\n!build/wanted.txt\nlogs/*\n!logs/kept/\n**/deep/*.key\nsp *",
    "app/.gitignore": "local.py\n!again.env\n/only-here.txt",
}
NAMES = [
    *("a.py", "x.env", "public.env", "again.env", "top.txt", "local.py", "only-here.txt", "sp ace é.txt"),
    *("build/wanted.txt", "build/b.txt", "logs/a.txt", "logs/kept/b.txt", "sub/deep/a.key", "sub/only-here.txt"),
    *("excluded.txt", "global.txt"),
]


def git(folder, *arguments):
    command = ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=a@b", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def by_git(folder):
    names = git(folder, "ls-files", "-coz", "--exclude-standard").split("\0")
    return {name for name in names if name and not name.endswith(".gitignore")}


def listed(folder):
    return {str(file) for file, _ in project_files(folder)}


def fill(root):
    for name, text in (dict.fromkeys([*NAMES, *(f"app/{name}" for name in NAMES)], "") | RULES).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "home/.config/git").mkdir(parents=True)
    (tmp_path / "home/.config/git/ignore").write_text("global.txt")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)


def test_the_files_are_gits_in_a_repository_a_subfolder_and_a_worktree(tmp_path):
    git(root := fill(tmp_path / "project"), "init")
    (root / ".git/info/exclude").write_text("excluded.txt")
    git(root, "add", "--force", "app/build/wanted.txt")
    git(root, "commit", "-m", "Track an ignored file")
    git(root, "worktree", "add", tmp_path / "linked")
    for folder in (root, root / "app", root / "app/build", fill(tmp_path / "linked")):
        assert listed(folder) == by_git(folder)
    assert {"a.py", "app/build/wanted.txt"} <= listed(root) and "x.env" not in listed(root)


def test_a_gitignore_counts_without_a_repository(tmp_path):
    (tmp_path / "home/.gitignore").write_text("*")
    root = fill(tmp_path / "home/project")
    found = listed(root), listed(root / "app")
    git(root, "init")
    assert found == (by_git(root), by_git(root / "app"))
    assert listed(root) == found[0]  # A new repository has no index.


def test_neither_a_link_to_an_ignored_file_nor_pawls_credentials_get_out(tmp_path, monkeypatch):
    root = fill(tmp_path / "project")
    before = listed(root)
    (root / "link.txt").symlink_to("x.env")
    monkeypatch.setenv("PAWL_HOME", str(root / "state"))
    credential("endpoint")
    assert listed(root) == before
