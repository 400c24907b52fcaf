"""The conversation of `pawl chat`, at a terminal or with piped input."""

import io
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from pawl.cli.output import print_note
from pawl.components.errors import InputError

if TYPE_CHECKING:
    from pawl.components.serving.dialogue import Dialogue
    from pawl.pipelines.commands.chat import ChatSession

_HELP = "Ctrl-C ends a reply, and Ctrl-D or /exit the chat. /reset starts afresh. End a line with \\ to add another."
# What a terminal would obey, and what reorders the text around it. Joiners and unusual spaces belong to the text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def converse(session: "ChatSession") -> None:
    """Answer each message on standard input. Standard output gets the replies, and standard error the notes."""
    from pawl.components.serving.dialogue import ContextFullError

    is_typed, refused = sys.stdin.isatty(), 0
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
    if is_typed:
        _edit_lines()
        print_note(_HELP)
    for text in _messages(is_typed):
        match text.strip():
            case "/exit" | "/quit":
                break
            case "/reset":
                session.reset()
                print_note("The conversation starts afresh.")
            case "/help":
                print_note(_HELP)
            case "":
                pass
            case _:
                try:
                    session.check(text)
                except InputError as error:
                    has_turns = any(dialogue.messages for dialogue in session.dialogues)
                    advice = " /reset starts afresh." if isinstance(error, ContextFullError) and has_turns else ""
                    print_note(escaped(f"{str(error).removesuffix('.')}. It was not sent.{advice}"))
                    refused += 1
                    continue
                for dialogue in session.dialogues:
                    _reply(dialogue, text, len(session.dialogues) > 1, is_typed)
    if refused and not is_typed:
        raise InputError(f"{refused} of the messages got no reply.")


def escaped(text: str) -> str:
    """Return a model's text with its control characters spelled out."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def _edit_lines() -> None:
    import readline  # Once it is imported, `input` has line editing and a history.

    if "libedit" not in str(readline.__doc__):
        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines then make one message.


def _messages(is_typed: bool) -> Iterator[str]:
    """Yield each line of input, joined with the next if it ends in a backslash."""
    earlier: list[str] = []
    while True:
        try:
            line = _typed("... " if earlier else ">>> ") if is_typed else input()
        except EOFError:
            break
        except KeyboardInterrupt:
            if not is_typed:
                raise
            earlier = []
            print_note("")
            continue
        line = line.removesuffix("\r").removeprefix("\ufeff")
        earlier.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(earlier)
            earlier = []
    if is_typed:
        print_note("")
    elif earlier:
        yield "\n".join(earlier)


def _typed(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # `input` would write it among the replies.
    return input()


@contextmanager
def _noting_ctrl_c(is_typed: bool) -> Iterator[list[int]]:
    """Note a first Ctrl-C in the list, since an exception may get lost in torch's callbacks. A second one raises."""
    presses: list[int] = []
    if not is_typed:  # Ctrl-C then ends the command.
        yield presses
        return

    def note(number: int, _: object) -> None:
        presses.append(number)
        if len(presses) > 1:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, note)
    try:
        yield presses
    finally:
        signal.signal(signal.SIGINT, before)


def _reply(dialogue: "Dialogue", text: str, is_named: bool, is_typed: bool) -> None:
    try:
        if is_named:
            print(f"[{escaped(dialogue.name)}]", flush=True)
        with _noting_ctrl_c(is_typed) as presses, closing(dialogue.stream(text)) as pieces:
            for piece in pieces:
                print(escaped(piece), end="", flush=True)
                if presses:
                    break
    except KeyboardInterrupt:
        if not is_typed:
            raise
        dialogue.ending = "interrupted"
    print(flush=True)
    endings = {
        "length": f"(The reply was cut off at {dialogue.spec.max_new_tokens} tokens. See --max-new-tokens.)",
        "context": f"(The reply has filled the context of {dialogue.spec.max_length} tokens. /reset starts afresh.)",
        "interrupted": "(Interrupted.)",
    }
    if dialogue.ending in endings:
        print_note(endings[dialogue.ending])
    if is_typed:
        print_note("")
