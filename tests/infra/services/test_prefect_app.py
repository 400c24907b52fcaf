import sqlite3
from contextlib import closing

import pytest

from pawl.infra.services.prefect_server import local_prefect
from tests.runs import eventually, prefect_client


@pytest.mark.slow
def test_the_database_is_migrated_once_for_each_release_of_prefect(tmp_path, monkeypatch):
    monkeypatch.setenv("PAWL_HOME", str(tmp_path))

    def query(text):
        with closing(sqlite3.connect(tmp_path / "prefect/prefect.db", timeout=60, isolation_level=None)) as database:
            return database.execute(text).fetchone()

    def start_and_read():
        with local_prefect() as server:
            server.wait_until_ready()
            eventually(lambda: query("PRAGMA user_version") not in [(0,), (1,)])
            with prefect_client(server) as client:
                return client.read_flow_runs()

    assert start_and_read() == []
    (revision,), release = query("SELECT * FROM alembic_version"), query("PRAGMA user_version")
    query("UPDATE alembic_version SET version_num = 'unknown'")  # On which a migration would fail.
    assert start_and_read() == []
    query(f"UPDATE alembic_version SET version_num = '{revision}'")
    query("PRAGMA user_version = 1")
    assert start_and_read() == []
    assert query("PRAGMA user_version") == release
