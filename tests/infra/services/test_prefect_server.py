"""Which Prefect server is chosen, and how a run reaches it."""

import asyncio
import warnings

import httpx
import pytest

from pawl.components.errors import InputError
from pawl.infra.services import prefect_server as module
from pawl.infra.services.prefect_server import external_prefect_api, external_prefect_ui, reporting_to
from tests.runs import eventually, flow_runs, free_port, prefect_client

CLOUD = "https://api.prefect.cloud/api/accounts/a/workspaces/w"


@pytest.fixture
def profile(tmp_path, monkeypatch):
    """Only reads settings: nothing is sent to the addresses that they name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFECT_PROFILES_PATH", str(tmp_path / "profiles.toml"))
    text = 'active = "team"\n[profiles.team]\nPREFECT_API_URL = "{}"'
    return lambda url: (tmp_path / "profiles.toml").write_text(text.format(url))


def test_the_profile_names_the_server_unless_the_variable_does(profile, monkeypatch):
    assert external_prefect_api() is None
    profile(CLOUD)
    assert (external_prefect_api(), external_prefect_ui()) == (CLOUD, "https://app.prefect.cloud/account/a/workspace/w")
    monkeypatch.setenv("PREFECT_API_URL", "https://team.invalid/api")
    assert external_prefect_ui() == "https://team.invalid"


@pytest.mark.usefixtures("profile")
@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", "PREFECT_API_URL={}"),
        ("prefect.toml", 'api.url = "{}"'),
        ("pyproject.toml", '[tool.prefect.api]\nurl = "{}"'),
    ],
)
def test_a_projects_settings_name_the_server(tmp_path, name, text):
    (tmp_path / name).write_text(text.format(CLOUD))
    assert external_prefect_api() == CLOUD


def test_a_profile_with_the_usual_address_and_no_server_gets_the_local_one(profile, monkeypatch):
    monkeypatch.setattr(module, "PREFECT_PORT", free_port())
    profile(f"http://localhost:{module.PREFECT_PORT}/api")
    assert external_prefect_api() is None


def test_only_its_own_home_gives_the_local_server_the_credential(prefect_server, monkeypatch, tmp_path):
    monkeypatch.setenv("PREFECT_API_URL", f"{prefect_server.url}/api")
    assert external_prefect_api() is None
    monkeypatch.setenv("PAWL_HOME", str(tmp_path))
    assert external_prefect_ui() == prefect_server.url
    with pytest.raises(InputError, match="PREFECT_API_AUTH_STRING"), reporting_to(None):
        pass
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", prefect_server.credential)
    with reporting_to(None) as address:
        assert address == prefect_server.url


def test_the_local_server_answers_401_without_the_credential(prefect_server):
    assert httpx.post(f"{prefect_server.url}/api/deployments/filter").status_code == 401
    assert httpx.get(f"{prefect_server.url}/api/variables/name/health").status_code == 401


def test_within_an_event_loop_a_flows_records_arrive_without_warnings(prefect_server):
    from prefect import flow, get_run_logger, task
    from prefect.client.schemas.filters import FlowRunFilter, LogFilter

    @flow(flow_run_name="in-a-notebook")
    def noted():
        task(lambda: None, name="only")()
        get_run_logger().warning("last words")

    async def cell():
        with reporting_to(prefect_server):
            noted()

    with warnings.catch_warnings(record=True, action="always") as caught:
        asyncio.run(cell())
    assert [each for each in caught if "never awaited" in str(each.message)] == []
    this = {"any_": [flow_runs(prefect_server, "in-a-notebook")[0].id]}
    with prefect_client(prefect_server) as client:
        assert "last words" in [log.message for log in client.read_logs(LogFilter(flow_run_id=this))]
        eventually(lambda: client.read_task_runs(flow_run_filter=FlowRunFilter(id=this)), 30)


def test_prefects_subscribers_get_in_by_their_first_message(prefect_server):
    from prefect.events import Event
    from prefect.events.clients import get_events_client, get_events_subscriber
    from prefect.events.filters import EventFilter

    async def send_and_hear():
        wanted = EventFilter(event={"name": ["pawl.heard"]})
        async with get_events_subscriber(wanted) as subscriber, get_events_client() as client:
            await client.emit(Event(event="pawl.heard", resource={"prefect.resource.id": "test"}))
            return await asyncio.wait_for(anext(subscriber), 60)

    with reporting_to(prefect_server):
        assert asyncio.run(send_and_hear()).event == "pawl.heard"
