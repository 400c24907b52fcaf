"""The `pawl` command. Each subcommand calls a function of `pawl.pipelines` and prints the result.

Modules that declare commands import heavy libraries only inside functions, so that `--help` answers at once.
"""
