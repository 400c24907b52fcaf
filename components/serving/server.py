"""The HTTP server of a replica or a chat, which runs in a thread beside the engine's."""

import asyncio
import hmac
import json
import secrets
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

from pawl.components.config.episodes import EndpointSettings
from pawl.components.episodes.gym_servers import PolicyAddress
from pawl.components.episodes.turns import LimitError
from pawl.components.errors import PawlError
from pawl.components.serving.access import api_key
from pawl.components.serving.api import Api, ServedModel
from pawl.components.serving.requests import Body
from pawl.components.serving.responses import Json, as_events

_KEEP_ALIVE_SECONDS = 3600  # Clients reuse connections, and one that is closed just then fails a call.
_BACKLOG = 4096
_Handler = Callable[[Request], Awaitable[Response]]


class Server:
    """The models' HTTP server. Without `settings` it answers only episodes, on a free port of loopback."""

    def __init__(self, models: Sequence[ServedModel], settings: EndpointSettings | None, replica: int = 0) -> None:
        self._keys = [api_key(settings)] if settings else []
        self._limit_mb = (settings or EndpointSettings()).max_request_mb
        sockets = [listen(settings.host, settings.port + replica)] if settings else []
        self._for_episodes, self._episodes = listen("127.0.0.1", 0), set[str]()
        sockets.append(self._for_episodes)
        self.apis = [Api(model) for model in models]
        self.api, self.inbox = self.apis[0], self.apis[0].inbox  # Episodes talk to the first model.
        handlers: dict[tuple[str, str], _Handler] = {
            ("GET", "/v1/models"): self._models,
            ("POST", "/tokenize"): self._tokenize,
            ("POST", "/v1/chat/completions"): partial(self._complete, is_chat=True),
            ("POST", "/v1/completions"): partial(self._complete, is_chat=False),
            ("GET", "/{rest:path}"): self._unknown,
            ("POST", "/{rest:path}"): self._unknown,
        }
        routes = [
            Route(prefix + path, partial(self._guarded, handler), methods=[method])
            for prefix in ("/episodes/{secret}", "")
            for (method, path), handler in handlers.items()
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

    def open_episode(self, secret: str) -> str:
        """Admit an episode's requests, and return its base URL, which is its credential."""
        self._episodes.add(secret)
        return f"http://127.0.0.1:{self._for_episodes.getsockname()[1]}/episodes/{secret}/v1"

    def admit_gym(self) -> PolicyAddress:
        """Return a loopback URL and a new key for the servers of NeMo Gym that this replica starts."""
        self._keys.append(key := secrets.token_urlsafe(24))
        return PolicyAddress(f"http://127.0.0.1:{self._for_episodes.getsockname()[1]}/v1", key, self.api.model.name)

    def close_episode(self, secret: str) -> None:
        self._episodes.discard(secret)

    def close(self) -> None:
        self._server.should_exit = self._server.force_exit = True
        self._thread.join()
        for api in self.apis:
            api.inbox.close()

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
        if request.path_params.get("secret") in self._episodes:
            return
        if not self._keys:
            raise HTTPException(401, "This episode has ended, or there is none with this URL.")
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_known = any(hmac.compare_digest(given.strip().encode(), key.encode()) for key in self._keys)
        if scheme.lower() != "bearer" or not is_known:
            raise HTTPException(401, "The API key is missing or wrong. The command that serves says where it is.")

    async def _unknown(self, request: Request) -> Response:
        routes = "/v1/chat/completions, /v1/completions, /v1/models and /tokenize"
        raise HTTPException(404, f"There is no such route. The policy is served at {routes}.")

    async def _models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [api.listing() for api in self.apis]})

    async def _tokenize(self, request: Request) -> Response:
        body = await self._body(request)
        return JSONResponse(self._api_for(body).tokenize(body))

    async def _complete(self, request: Request, is_chat: bool) -> Response:
        body = await self._body(request)
        work = self._api_for(body).complete(body, is_chat, request.path_params.get("secret"))
        whole = await _while_connected(request, work)
        if not body.get("stream"):
            return JSONResponse(whole)
        options = body.get("stream_options")
        events = as_events(whole, isinstance(options, dict) and bool(options.get("include_usage")))
        return Response("".join(events), media_type="text/event-stream")

    def _api_for(self, body: Body) -> Api:
        """Return the routes of the model that the body names. A lone model answers to any name."""
        for api in self.apis:
            if len(self.apis) == 1 or body.get("model") in (None, api.model.name):
                return api
        raise LookupError(f"There is no such model. The models are {' and '.join(x.model.name for x in self.apis)}.")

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
    """Return the result of `work`, or cancel it if the client disconnects first."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        raise PawlError(f"rollout.endpoint: cannot listen on {host}, port {port}: {error}") from None


def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _error(error.status_code, error.detail)


def _error(status: int, message: str, code: str | None = None) -> Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return JSONResponse({"error": error}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
