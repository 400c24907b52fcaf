"""One `EngineSpec` for each value of `rollout.engine.type`."""
