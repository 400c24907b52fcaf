"""Helpers that inspect the command line without running a command."""

from typer.core import TyperGroup
from typer.main import get_command

from pawl.cli.main import app

ROOT = get_command(app)


def leaf_commands(command=ROOT, path=""):
    """Return every command that has no subcommands, by its words after `pawl`."""
    if not isinstance(command, TyperGroup):
        return {path.strip(): command}
    return {
        words: leaf
        for name, child in command.commands.items()
        for words, leaf in leaf_commands(child, f"{path} {name}").items()
    }


def parse(words):
    """Parse the words after `pawl`, and return the command's context. Its `params` are the parsed values."""
    command, words = ROOT, list(words)
    while isinstance(command, TyperGroup):
        command = command.commands[words.pop(0)]
    return command.make_context(command.name, words)
