"""One typed Prefect task per stage: take handles, call a pool, return a handle."""
