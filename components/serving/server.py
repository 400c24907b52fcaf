"""One replica's HTTP server, in a thread beside the engine's."""

import asyncio
import hmac
import json
import socket
import threading
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from pawl.components.episodes.chat import Chat
from pawl.components.episodes.exchange import LimitError
from pawl.components.errors import PawlError
from pawl.components.recipe.episodes import EndpointSettings
from pawl.components.recipe.schema import Recipe
from pawl.components.rollout import RolloutSpec
from pawl.components.serving.access import api_key, is_loopback
from pawl.components.serving.api import Api
from pawl.components.serving.inbox import Inbox
from pawl.components.serving.requests import Body
from pawl.components.serving.responses import Json, as_events

_KEEP_ALIVE_SECONDS = 3600  # Clients reuse connections, and one that is closed just then fails a call.
_BACKLOG = 4096
_Handler = Callable[[Request], Awaitable[Response]]


class Server:
    """Without `rollout.endpoint` it answers only episodes, on a free port of loopback."""

    def __init__(self, recipe: Recipe, chat: Chat, specs: Sequence[RolloutSpec], replica: int) -> None:
        settings = recipe.rollout.endpoint
        self._key, self._limit_mb = settings and api_key(settings), (settings or EndpointSettings()).max_request_mb
        self._is_open, self._for_episodes = settings is not None, _listen("127.0.0.1", 0)
        sockets = [self._for_episodes, *([_listen(settings.host, settings.port + replica)] if settings else [])]
        self.inbox = Inbox()
        self.api = Api(recipe.model.name, chat, specs, self.inbox, recipe.rollout.episodes.concurrency)
        handlers: dict[tuple[str, str], _Handler] = {
            ("GET", "/v1/models"): self._models,
            ("POST", "/tokenize"): self._tokenize,
            ("POST", "/v1/chat/completions"): partial(self._complete, is_chat=True),
            ("POST", "/v1/completions"): partial(self._complete, is_chat=False),
        }
        routes = [
            Route(prefix + path, partial(self._guarded, handler), methods=[method])
            for (method, path), handler in handlers.items()
            for prefix in ["/episodes/{secret}", *[""] * self._is_open]
        ]
        app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            backlog=_BACKLOG,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[sockets], name="pawl-endpoint", daemon=True)
        self._thread.start()

    def episode_url(self, secret: str) -> str:
        return f"http://127.0.0.1:{self._for_episodes.getsockname()[1]}/episodes/{secret}/v1"

    def close(self) -> None:
        self._server.should_exit = self._server.force_exit = True
        self._thread.join()
        self.inbox.close()

    async def _guarded(self, handler: _Handler, request: Request) -> Response:
        self._admit(request)
        try:
            return await handler(request)
        except LimitError as error:
            return _error(400, str(error), "context_length_exceeded")
        except LookupError as error:
            return _error(404, str(error))
        except (ValueError, RecursionError, ClientDisconnect) as error:
            return _error(400, str(error))

    def _admit(self, request: Request) -> None:
        _, port = request.scope["server"]
        if "secret" in request.path_params and port == self._for_episodes.getsockname()[1]:
            return
        if self._key:
            if not hmac.compare_digest(
                request.headers.get("authorization", "").encode(), f"Bearer {self._key}".encode()
            ):
                raise HTTPException(401, "The API key is missing or wrong.")
        elif not is_loopback(request.url.hostname or "") or "origin" in request.headers:
            raise HTTPException(403, "Without a key, this endpoint answers only programs that call it as localhost.")

    async def _models(self, request: Request) -> Response:
        return JSONResponse(self.api.models())

    async def _tokenize(self, request: Request) -> Response:
        return JSONResponse(self.api.tokenize(await self._body(request)))

    async def _complete(self, request: Request, is_chat: bool) -> Response:
        body = await self._body(request)
        whole = await _while_connected(request, self.api.complete(body, is_chat, request.path_params.get("secret")))
        if not body.get("stream"):
            return JSONResponse(whole)
        options = body.get("stream_options")
        events = as_events(whole, isinstance(options, dict) and bool(options.get("include_usage")))
        return Response("".join(events), media_type="text/event-stream")

    async def _body(self, request: Request) -> Body:
        data = bytearray()
        async for chunk in request.stream():
            data += chunk
            if len(data) > self._limit_mb << 20:
                raise HTTPException(413, f"The request is over {self._limit_mb} MB (rollout.endpoint.max_request_mb).")
        body = json.loads(data)
        if not isinstance(body, dict):
            raise ValueError("The request must be a JSON object.")
        json.dumps(body, ensure_ascii=False).encode()  # Half a surrogate pair is valid JSON, but not text.
        return body


async def _while_connected(request: Request, work: Awaitable[Json]) -> Json:
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=_BACKLOG
        )
    except (OSError, OverflowError) as error:
        raise PawlError(f"rollout.endpoint: cannot listen on {host}, port {port}: {error}") from None


def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _error(error.status_code, error.detail)


def _error(status: int, message: str, code: str | None = None) -> Response:
    return JSONResponse(
        {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}, status
    )
