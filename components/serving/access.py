"""The API key that callers of the endpoint need."""

import ipaddress
import os

from pawl.components.config.episodes import EndpointSettings
from pawl.components.core.home import credential, credential_file
from pawl.components.errors import InputError

_SERVICE = "endpoint"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def api_key(settings: EndpointSettings) -> str:
    """Return the user's key, or else the one generated for this machine. A key is never stored with a run."""
    if key := os.environ.get(settings.key_variable, "").strip():
        return key
    if not is_loopback(settings.host):  # Each node would make another, where clients elsewhere cannot read it.
        raise InputError(
            f"{settings.host} can be reached from other machines, so it needs a key",
            key="rollout.endpoint.host",
            hint=f"Set {settings.key_variable} in the environment of every node.",
        )
    return credential(_SERVICE)


def endpoint_note(settings: EndpointSettings) -> str:
    """Return a line that gives the endpoint's address and says where its key is, without showing the key."""
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    is_generated = not os.environ.get(settings.key_variable, "").strip() and is_loopback(settings.host)
    location = f"the file {credential_file(_SERVICE)}" if is_generated else f"the variable {settings.key_variable}"
    return f"Endpoint: http://{host}:{settings.port}/v1, with the API key in {location}"
