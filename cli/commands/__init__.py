"""The subcommands of `pawl`. Importing a module registers its commands, and the help lists them in this order."""

from importlib import import_module

for _module in (
    *("train", "pipeline", "sweep", "check", "score", "serve"),
    *("status", "rollouts", "report", "evaluate", "chat", "export", "verify"),
    *("setup", "projection", "cluster"),
):
    import_module(f"{__name__}.{_module}")
