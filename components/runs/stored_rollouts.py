"""A run's stored samples, joined with the dataset rows that they were sampled for."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from pawl.components.config.data import Role
from pawl.components.config.derived import environments
from pawl.components.config.episodes import MultiTurnSettings
from pawl.components.config.schema import Recipe
from pawl.components.core.pins import pinned
from pawl.components.data.building import Tables, open_tables, rows_digest
from pawl.components.data.tables import RepositoryReader
from pawl.components.errors import DamagedError, InputError
from pawl.components.images.messages import without_bytes
from pawl.components.images.sources import inline_pictures
from pawl.components.recipe.load import load_recipe
from pawl.components.records import Row
from pawl.components.rewards.identity import row_hash
from pawl.components.rewards.maths.expected_answer import MARK_COLUMN
from pawl.components.rows.columns import Columns
from pawl.components.rows.episodes import read_task
from pawl.components.rows.messages import Conversation
from pawl.components.rows.shapes import read_prompt
from pawl.components.runs.forks import as_ranges
from pawl.components.runs.stored_recipes import inherited_recipes, stored_pins, stored_recipe
from pawl.components.runs.validations import ROWS, Validations
from pawl.components.storage.logs import Lines, file_error
from pawl.components.storage.run_directory import RunDirectory

Steps = int | range | Iterable[int | range] | None


@dataclass(frozen=True)
class StepRollouts:
    """The lines of one file of rollouts, and the tables that they are known to refer to."""

    step: int
    held_out: bool
    recipe: Recipe  # The recipe that sampled them.
    tables: Tables
    groups: list[list[Row]]

    def row(self, line: Row) -> Row:
        """Return a line's row as the reward got it, which is with a hash in place of each inline image."""
        row = self.tables[line["source"]][line["row"]]
        if not line.get("media") or isinstance(environments(self.recipe)[line["source"]], MultiTurnSettings):
            return row
        return without_bytes(row, list(inline_pictures(row, line["media"])))

    def conversation(self, line: Row) -> Conversation:
        """Return the prompt of a line's row, as training read it."""
        row, environment = self.tables[line["source"]][line["row"]], environments(self.recipe)[line["source"]]
        columns = Columns.of(self.recipe.data.sources()[line["source"]])
        if isinstance(environment, MultiTurnSettings):
            return read_task(row, columns, environment)
        return read_prompt(row, columns, environment.spec.reads_answer)

    def joined(self, tokens: bool) -> Iterator[Row]:
        """Yield each line with its step, its number of sampled tokens, and its row's columns as `row.NAME`."""
        sources = self.recipe.data.sources()
        for lines in self.groups:
            source = sources[lines[0]["source"]]
            about = {"step": self.step, "dataset": source.name or source.path}
            columns = {f"row.{name}": x for name, x in self.row(lines[0]).items() if name != MARK_COLUMN}
            for line in lines:
                length = sum(end - start for start, end in sampled_spans(line))
                kept = {name: x for name, x in line.items() if tokens or name != "token_ids"}
                yield about | kept | {"length": length} | columns


def sampled_spans(line: Row) -> list[list[int]]:
    """Return the start and end of each span of a line's `token_ids` that the policy sampled."""
    return line.get("trained_spans", [[line["prompt_length"], len(line["token_ids"])]])


class StoredRollouts:
    """A reader of a run's training or held-out samples. It writes nothing, and needs neither model nor reward.

    `moved` are overrides that say where the run's datasets are now.
    """

    def __init__(
        self,
        directory: RunDirectory,
        held_out: bool = False,
        moved: Sequence[str] = (),
        read_repository: RepositoryReader | None = None,
    ) -> None:
        self._directory, self._held_out, self._read_repository = directory, held_out, read_repository
        self._lineage, self._files = directory.read_lineage(), directory.rollouts_files(held_out)
        self._checksums = directory.checksums.current()
        self.recipe = load_recipe(stored_recipe(directory))
        if not self.recipe.on_policy:
            raise InputError(f"{directory.path} has no rollouts, since {self.recipe.algorithm.type} samples nothing.")
        self._located = load_recipe(stored_recipe(directory), moved)
        self._inherited = [(x.through_step, load_recipe(x.recipe)) for x in inherited_recipes(directory)]
        self._opened: dict[tuple[int, Role], Tables] = {}  # By the id of the recipe that names them, and their role.

    def read(self, steps: Steps = None) -> Iterator[StepRollouts]:
        """Return an iterator over these steps' files. A range takes the steps within it that have one."""
        return map(self._step, self._chosen(steps))

    def _chosen(self, steps: Steps) -> list[int]:
        what = "held-out samples" if self._held_out else "rollouts"
        if not self._files:
            raise InputError(f"{self._directory.path} has no {what}.")
        chosen = set(self._files) if steps is None else set[int]()
        for wanted in () if steps is None else [steps] if isinstance(steps, int | range | str) else steps:
            found = {step for step in self._files if (step in wanted if isinstance(wanted, range) else step == wanted)}
            if not found:
                which = f"{wanted.start} to {wanted.stop - 1}" if isinstance(wanted, range) else repr(wanted)
                hint = f"It has those of these steps: {as_ranges(self._files)}."
                raise InputError(f"{self._directory.path} has no {what} of step {which}", hint=hint)
            chosen |= found
        return sorted(chosen)

    def _step(self, step: int) -> StepRollouts:
        path = self._files[step]
        name = path.relative_to(self._directory.path).as_posix()
        if name in self._checksums and (error := file_error(path, self._checksums[name])):
            raise DamagedError(error)
        groups = [list(lines) for _, lines in groupby(Lines(path).read(), key=lambda line: line["group_id"])]
        inherited = next((recipe for through, recipe in self._inherited if step <= through), None)
        if inherited is None:
            return self._joined(step, groups, self.recipe, self._located, self._own_digest(step))
        # The rows of a step that a fork inherited are most often the fork's own, which may have moved since.
        try:
            return self._joined(step, groups, inherited, self._located, None)
        except InputError as error:
            of_own_rows = error
        try:
            return self._joined(step, groups, inherited, inherited, None)
        except InputError as error:
            raise (of_own_rows if inherited.data == self.recipe.data else error) from None

    def _own_digest(self, step: int) -> str | None:
        """Return the hash of the rows of one of the run's own steps, or None if the lineage no longer has it."""
        if not self._held_out:
            return self._lineage.hashes["training data"]
        newest = max(self._files)
        is_newest = step == newest or ROWS not in Validations(self._directory).changes(step, newest)
        return self._lineage.validation_data if is_newest and not self._has_images else None

    @property
    def _has_images(self) -> bool:
        return "image processor" in self._lineage.hashes  # Then the hash of the held-out rows covers their images.

    def _joined(
        self, step: int, groups: list[list[Row]], recipe: Recipe, located: Recipe, digest: str | None
    ) -> StepRollouts:
        """Join a file with the datasets that `located` names, or raise `InputError` unless they are the right ones."""
        role: Role = "validation" if self._held_out else "train"
        read: Role = "train" if recipe.data.validation_split else role
        sources, key = recipe.data.stated(read), f"data.{read}"
        hint = f"If the original is elsewhere, name it as in data.{min(sources or [read])}.name=FILE."
        if not sources or sources.keys() != located.data.stated(read).keys():
            raise InputError(f"these are not the datasets that step {step} was sampled from", key=key, hint=hint)
        if (cached := (id(located), read)) not in self._opened:
            try:
                with pinned(stored_pins(self._directory)):
                    self._opened[cached] = open_tables(located.data, read, self._read_repository)
            except InputError as error:
                raise InputError(f"the run's rows cannot be opened: {error}", key=key, hint=hint) from None
        result = StepRollouts(step, self._held_out, recipe, self._opened[cached], groups)

        found = rows_digest(recipe.data, result.tables, role)
        if digest:
            is_same = found == digest
        elif all("row_hash" in lines[0] for lines in groups) or (self._held_out and self._has_images):
            is_same = True
        else:  # The first release stored no hashes of rows.
            parents = self._lineage.parent.hashes if self._lineage.parent else {}
            is_same = found == (self._lineage.validation_data if self._held_out else parents.get("training data"))
        # The held-out rows may change while a run continues, so only the training rows' hash is proof by itself.
        if not is_same or not ((digest and not self._held_out) or all(_fits(result, lines[0]) for lines in groups)):
            names = " or ".join(table.name for table in result.tables.values())
            raise InputError(f"{names} has changed since step {step} was sampled", key=key, hint=hint)
        return result


def _fits(rollouts: StepRollouts, line: Row) -> bool:
    """Return whether the row at a line's index is the one that the line was sampled for."""
    if line["row"] >= len(rollouts.tables.get(line["source"], ())):
        return False
    if "row_hash" in line:
        return row_hash(rollouts.row(line)) == line["row_hash"]
    try:
        return bool(line.get("media")) or rollouts.conversation(line).prompt_text() == line["prompt"]
    except ValueError:
        return False
