"""The guard in front of a local server, which passes on only the requests that carry a secret.

Programs send the server's credential. A browser signs in by a link whose token is valid until the server stops. It
keeps the token as an HTTP password, which is sent only to this port, whereas a cookie goes to every port of the host.
"""

import asyncio
import base64
import hmac
import json
import os
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pawl.infra.services.local_server import CREDENTIAL_VARIABLE, SIGN_IN_PATH, TOKEN_VARIABLE, USER

_SIGNED_IN_PATH = "/signed-in"  # At the root, so that the browser sends the password to every path unasked.
_FIRST_MESSAGE_SECONDS = 30
_POLICY_VIOLATION = 1008
_HOW_TO_GET_IN = "This server is private. Its owner runs `pawl ui`, which prints how to sign in."
_SIGN_IN_PAGE = f"""<!doctype html>
<meta charset="utf-8"><title>Sign in to Pawl</title>
<body style="font: 16px sans-serif; margin: 4em">
<p>This server is private. Run <code>pawl ui</code> and open the link that it prints.
A link stops working when its server stops.</p>
<form><label>Or paste the server's file in <code>PAWL_HOME/credentials</code>: <input type="password"></label>
<button>Sign in</button></form>
<script>
const isLink = location.pathname === "{SIGN_IN_PATH}";
function signIn(secret) {{
  const request = new XMLHttpRequest();
  request.open("GET", "{_SIGNED_IN_PATH}", true, "{USER}", secret.trim().replace("{USER}:", ""));
  request.onload = () => request.status === 204 && (isLink ? location.replace("/") : location.reload());
  request.send();
}}
document.forms[0].onsubmit = event => {{ event.preventDefault(); signIn(event.target[0].value); }};
if (isLink && location.hash) signIn(location.hash.slice(1));
</script>
"""


class Guard:
    """An ASGI app that answers 401 to a request without a secret, except for the server's health check."""

    def __init__(self, app: ASGIApp, health_path: str) -> None:
        self._app = app
        self._health_path = health_path
        self._secrets = os.environ[CREDENTIAL_VARIABLE].encode(), f"{USER}:{os.environ[TOKEN_VARIABLE]}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (scope.get("method"), scope["path"]) == ("GET", self._health_path):
            await self._app(scope, receive, send)
        else:
            await self._answer_to(scope, Headers(scope=scope))(scope, receive, send)

    def _answer_to(self, scope: Scope, headers: Headers) -> ASGIApp:
        if scope["path"] == SIGN_IN_PATH:
            return _refusal(scope, headers)
        if not self._accepts(_secret_in(headers)):
            is_prefect_socket = "prefect" in scope.get("subprotocols", ())
            return self._admit_by_first_message if is_prefect_socket else _refusal(scope, headers)
        if _is_from_another_site(scope, headers):
            return JSONResponse({"detail": "Pages from other addresses may not use this server."}, 403)
        return Response(status_code=204) if scope["path"] == _SIGNED_IN_PATH else self._app

    def _accepts(self, given: bytes) -> bool:
        return any(hmac.compare_digest(given, secret) for secret in self._secrets)

    async def _admit_by_first_message(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Authenticate a websocket from a Prefect worker or subscriber, whose first message holds the credential."""
        received = [await receive()]
        await send({"type": "websocket.accept", "subprotocol": "prefect"})
        try:
            received.append(await asyncio.wait_for(receive(), _FIRST_MESSAGE_SECONDS))
            if received[-1]["type"] == "websocket.disconnect":
                return
            given = json.loads(received[-1]["text"])["token"].encode()
        except (TimeoutError, ValueError, KeyError, TypeError, AttributeError):
            given = b""
        if not self._accepts(given):
            await send({"type": "websocket.close", "code": _POLICY_VIOLATION, "reason": _HOW_TO_GET_IN})
            return

        async def receive_again() -> Message:
            return received.pop(0) if received else await receive()

        async def send_the_rest(message: Message) -> None:
            if message["type"] != "websocket.accept":
                await send(message)

        await self._app(scope, receive_again, send_the_rest)


def shared_socket(host: str, port: int) -> socket.socket:
    """Bind the port that the processes using the server have reserved for it."""
    # asyncio turns Nagle's delay off only if the protocol is named.
    bound = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    bound.bind((host, port))
    return bound


def _secret_in(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    try:
        return base64.b64decode(value) if scheme.lower() == "basic" else value.encode()
    except ValueError:
        return b""


def _is_from_another_site(scope: Scope, headers: Headers) -> bool:
    """Return whether another page made the request. Browsers add the password to those too. Links are allowed."""
    if site := headers.get("sec-fetch-site"):
        follows_link = scope.get("method") == "GET" and headers.get("sec-fetch-dest") == "document"
        return site not in ("same-origin", "none") and not follows_link
    return "origin" in headers and urlsplit(headers["origin"]).netloc != headers.get("host")


def _refusal(scope: Scope, headers: Headers) -> Response:
    # A browser answers a Basic challenge with a dialog that hides the page, so it gets one only while it signs in.
    is_quiet = "sec-fetch-site" in headers and scope["path"] != _SIGNED_IN_PATH
    challenge = {"WWW-Authenticate": f'{"Bearer" if is_quiet else "Basic"} realm="Pawl"', "Cache-Control": "no-store"}
    if "text/html" in headers.get("accept", ""):
        return HTMLResponse(_SIGN_IN_PAGE, 401, challenge)
    return JSONResponse({"detail": _HOW_TO_GET_IN}, 401, challenge)
