"""`pawl projection`, which builds and shows matrices that map one tokenizer to another."""

from collections.abc import Iterator
from typing import Annotated, Any

from pawl import pipelines
from pawl.cli.app import SETUP, command, group
from pawl.cli.output import aligned, field_lines, print_report
from pawl.cli.parameters import Json, argument, flag, option

TrustRemoteCode = Annotated[bool, flag("--trust-remote-code", "Run code that comes with a tokenizer.")]
_TOKENIZER_HELP = "A folder or Hub id. Only its tokenizer is read."
_TokenizerLocation = Annotated[str | None, option("MODEL", "Where this tokenizer is.", "the name in the file")]
_ROW_KINDS = {"one_to_one": "lead to one token", "to_several": "lead to several", "to_none": "lead nowhere"}
projection = group("projection", "Build and inspect matrices for distilling across tokenizers.", SETUP)


@command("pawl projection build distilbert/distilgpt2 Qwen/Qwen3-8B", parent=projection)
def build(
    student: Annotated[str, argument("STUDENT", _TOKENIZER_HELP)],
    teacher: Annotated[str, argument("TEACHER", _TOKENIZER_HELP)],
    output: Annotated[str, option("FILE", "The file to write.")] = "projection.safetensors",
    top_k: Annotated[int, option("K", "The most teacher tokens for one student token.")] = 4,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Build the matrix that maps a student's tokens to a teacher's."""
    result = pipelines.build_projection(student, teacher, output, top_k, trust_remote_code)
    print_report(result, as_json, lambda: projection_lines(result))


@command("pawl projection show projection.safetensors ' 2019'", parent=projection)
def show(
    file: Annotated[str, argument("FILE", "A file from `pawl projection build`, or NeMo RL's .pt file.")],
    texts: Annotated[list[str] | None, argument("TEXT", "Show the rows of this text's tokens.")] = None,
    student: _TokenizerLocation = None,
    teacher: _TokenizerLocation = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Show a matrix's coverage and some of its rows."""
    result = pipelines.show_projection(
        file, *texts or (), student=student, teacher=teacher, trust_remote_code=trust_remote_code
    )
    print_report(result, as_json, lambda: projection_lines(result))


def projection_lines(result: dict[str, Any]) -> list[str]:
    """Describe the result of `pipelines.build_projection` or `pipelines.show_projection`."""
    return [*field_lines(_projection_fields(result)), "", *aligned(map(_projection_cells, result["rows"]), gap=2)]


def _projection_fields(result: dict[str, Any]) -> Iterator[tuple[str, str]]:
    student, teacher, coverage = result["student"], result["teacher"], result["coverage"]
    yield "Matrix", f"{result['file']}, [{student['tokens']}, {result['top_k']}], SHA-256 {result['sha256'][:16]}"
    if result["format"] != "pawl":
        yield "", "The file is in NeMo RL's format, which has no hashes of the tokenizers."
    yield "Student", f"{student['name']}, {student['tokens']} tokens"
    for kind, words in _ROW_KINDS.items():
        yield "", f"{coverage[kind]} ({coverage[kind] / student['tokens']:.1%}) {words}"
    yield "Teacher", f"{teacher['name']}, {teacher['tokens']} tokens"
    reached = coverage["teacher_tokens_reached"]
    yield "", f"{reached} ({reached / teacher['tokens']:.1%}) are reached"


def _projection_cells(row: dict[str, Any]) -> list[str]:
    targets = ", ".join(f"{target['text']!r} {target['weight']:.3g}" for target in row["to"])
    return [str(row["id"]), repr(row["text"]), f"-> {targets or 'nothing'}"]
