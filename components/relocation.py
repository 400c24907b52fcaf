"""Where a worker finds a file or a model that the recipe names, if it was copied for the sake of other nodes.

The table is in the environment, so that the processes that a worker starts have it too.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path

_VARIABLE = "PAWL_RELOCATED"


def as_variables(places: Mapping[str, Path]) -> dict[str, str]:
    return {_VARIABLE: json.dumps({name: str(place) for name, place in places.items()})}


def relocated(name: str | Path) -> Path | None:
    place = json.loads(os.environ.get(_VARIABLE, "{}")).get(str(name))
    return Path(place) if place else None
