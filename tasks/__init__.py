"""One Prefect task for each stage of a run. A task takes handles, calls a pool and returns a handle.

A stage names its journal entry after a hash of its inputs, and skips its work if that entry is already finished.
"""
