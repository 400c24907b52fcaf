"""Who may use the endpoint."""

import ipaddress
import os

from pawl.components.errors import InputError
from pawl.components.recipe.episodes import EndpointSettings


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def api_key(settings: EndpointSettings) -> str | None:
    """It is read where it is needed, so that it is never stored with a run."""
    key = os.environ.get(settings.key_variable) or None
    if key is None and not is_loopback(settings.host):
        raise InputError(
            f"rollout.endpoint.host {settings.host} can be reached from other machines, so it needs a key: "
            f"set {settings.key_variable} in the environment of every node."
        )
    return key
