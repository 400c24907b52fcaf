"""Seeds derived from what is being drawn, so that they never depend on what a process did before."""

import hashlib


def derive_seed(seed: int, *path: int | str) -> int:
    digest = hashlib.sha256(repr((seed, *path)).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
