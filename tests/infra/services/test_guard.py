import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route, WebSocketRoute
from starlette.testclient import TestClient, WebSocketDenialResponse
from starlette.websockets import WebSocketDisconnect

from pawl.infra.services.auth_guard import Guard
from pawl.infra.services.local_server import CREDENTIAL_VARIABLE, TOKEN_VARIABLE

OWNER = {"Authorization": "Bearer pawl:secret"}


async def echo(socket):
    await socket.accept()
    await socket.send_json(await socket.receive_json())


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setenv(CREDENTIAL_VARIABLE, "pawl:secret")
    monkeypatch.setenv(TOKEN_VARIABLE, "token")
    anything = Route("/{path:path}", lambda request: PlainTextResponse("inside"), methods=["GET", "POST", "DELETE"])
    return TestClient(Guard(Starlette(routes=[WebSocketRoute("/socket", echo), anything]), "/api/health"))


@pytest.mark.parametrize("method", ["GET", "POST", "DELETE", "OPTIONS"])
@pytest.mark.parametrize("path", ["/", "/graphql", "/api/ready", "/api/variables/name/api/health", "/api/health/x"])
def test_every_request_needs_a_secret(client, method, path):
    assert client.request(method, path).status_code == 401


def test_only_reading_the_health_is_open(client):
    assert (client.get("/api/health").status_code, client.post("/api/health").status_code) == (200, 401)


@pytest.mark.parametrize(
    "given", ["", "Basic", "Basic %", "Basic cGF3bDo=", "Bearer ", "Bearer pawl:secre", b"Basic \xe9"]
)
def test_a_wrong_secret_is_refused(client, given):
    assert client.get("/", headers={"Authorization": given}).status_code == 401


@pytest.mark.parametrize("how", [{"auth": ("pawl", "secret")}, {"auth": ("pawl", "token")}, {"headers": OWNER}])
def test_the_credential_and_the_links_token_get_in(client, how):
    assert client.post("/", **how).text == "inside"


def test_the_page_for_signing_in_holds_no_secret(client):
    page = client.get("/sign-in", headers={"Accept": "text/html"}).text
    assert "pawl ui" in page
    assert "pawl:secret" not in page
    assert "token" not in page


@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [
        ("POST", {"Sec-Fetch-Site": "same-origin"}, 200),
        ("GET", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"}, 200),
        ("POST", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"}, 403),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}, 403),
        ("POST", {"Origin": "http://testserver"}, 200),
        ("POST", {"Origin": "http://testserver:8000"}, 403),
    ],
)
def test_another_page_cannot_act_through_a_signed_in_browser(client, method, headers, status):
    assert client.request(method, "/", headers=OWNER | headers).status_code == status


def test_a_websocket_needs_the_credential_in_its_header_or_first_message(client):
    with pytest.raises(WebSocketDenialResponse) as refusal, client.websocket_connect("/socket"):
        pass
    assert refusal.value.status_code == 401
    for options in ({"headers": dict(OWNER)}, {"subprotocols": ["prefect"]}):
        with client.websocket_connect("/socket", **options) as socket:
            socket.send_json({"token": "pawl:secret"})
            assert socket.receive_json() == {"token": "pawl:secret"}


@pytest.mark.parametrize("first", ['{"token": "wrong"}', '{"token": null}', "{}", "[]", "no JSON"])
def test_a_websocket_with_a_wrong_first_message_is_closed(client, first):
    with client.websocket_connect("/socket", ["prefect"]) as socket:
        socket.send_text(first)
        with pytest.raises(WebSocketDisconnect):
            socket.receive_json()
