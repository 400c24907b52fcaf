"""A journal that takes the entries which another run of its sweep has finished, and offers its own.

An entry's name covers its inputs and settings, but not the weights or the way in which they were run. So shared
entries are filed under a hash of those too. They are hard links, which outlast the pruning of the run that made them.

.pawl-shared/entries/3fa9.../step-000001/generate-1f0c.../    an entry, with a hash of those that it was made from
.pawl-shared/weights/RUN_ID/step-000007                       a hash of all that a run has trained on so far
.pawl-shared/images/                                          the images that the entries refer to
"""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.config.section import hashed_mapping
from pawl.components.core import files
from pawl.components.core.handles import Batch, Metrics
from pawl.components.errors import DamagedError
from pawl.components.images.store import ImageStore
from pawl.components.runs.inputs import Inputs
from pawl.components.storage.formats import FinishedEntry, encode_step
from pawl.components.storage.journal import Journal, stage_of
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import Lineage

_SAMPLING = ("generate", "score", "load")
_MODEL_OUTPUTS = ("logprob", "advantage")
_STARTING_WEIGHTS = ("model", "tokenizer", "starting adapter", "image processor")
_IDLE_AT_START = ("rank", "alpha", "init", "dropout", "dropout_on", "export_merged")  # A new adapter adds exactly 0.
_MADE_FROM = "made-from.sha256"
_SHARE_OF_DISK = 0.1  # Of the free space. Past this, only the entries of steps 0 and 1 are offered.


class SharedStages:
    """The folder in which the runs of a sweep leave entries for each other."""

    def __init__(self, sweep_folder: Path) -> None:
        self.folder = sweep_folder / ".pawl-shared"
        self.images = ImageStore(self.folder / "images")

    def under(self, key: str) -> Journal:
        return Journal(self.folder / "entries" / key[:32])

    def weights_file(self, run_id: str | None, step: int) -> Path:
        return self.folder / "weights" / str(run_id) / files.step_name(step)

    def room(self) -> float:
        """Return how many more bytes it may hold."""
        used = sum(file.stat().st_size for file in files.files_in(self.folder))
        return _SHARE_OF_DISK * shutil.disk_usage(self.folder.parent).free - used

    def forget_later_steps(self) -> None:
        """Delete all but the entries of steps 0 and 1, which runs that are added to the sweep are likely to want."""
        kept: set[str] = set()
        for journal in map(Journal, list(self.folder.glob("entries/*"))):
            for step in journal.steps():
                if step > 1:
                    files.remove_folder(journal.step_folder(step))
                elif self.images.folder.exists():
                    kept.update(*map(journal.media, journal.entries(step)))
            if not journal.steps():
                shutil.rmtree(journal.folder)
        for image in files.files_in(self.images.folder):
            if image.name not in kept:
                image.unlink()


def kinship(inputs: Inputs, lineage: Lineage) -> str:
    """Return a hash that two runs have in common if they may share stages after their first step."""
    recipe = inputs.recipe
    if recipe.on_policy and recipe.mode == "train":
        return files.digest_of(_training(recipe, lineage), inputs.reward_key)
    return files.digest_of(lineage.hashes["model"], inputs.train.identity, recipe.seed, recipe.rows_per_step)


def _training(recipe: Recipe, lineage: Lineage) -> Any:
    """Return what decides a step's effect on the weights, apart from its batch and rates, which its record has."""
    settings = {key: value for key, value in lineage.settings.items() if not key.startswith("train.schedule.")}
    return settings, lineage.hashes, _layout(recipe)


def _layout(recipe: Recipe) -> Any:
    train = recipe.train
    return train.microbatch_tokens, train.logprob_tokens, train.packing, train.backend, train.activation_checkpointing


class SharedJournal(Journal):
    """The journal of a run in a sweep. `placement` describes its workers, whose number and threads decide rounding.

    Entries after step 1 are offered only with `has_kin`: if a run that has yet to finish has the same `kinship`.
    """

    def __init__(
        self, directory: RunDirectory, inputs: Inputs, shared: SharedStages, placement: Any, has_kin: bool
    ) -> None:
        from pawl.components.algorithms.base import build_algorithm  # This imports torch.

        super().__init__(directory.journal.folder)
        recipe, lineage = inputs.recipe, directory.read_lineage()
        self._directory, self._shared, self._run_id = directory, shared, lineage.run_id
        self._room = shared.room() if has_kin else 0.0
        self._has_images = "image processor" in lineage.hashes

        model = hashed_mapping(replace(recipe.model, name=""))
        if recipe.model.lora and not recipe.model.lora.adapter:
            model["lora"] = {name: value for name, value in model["lora"].items() if name not in _IDLE_AT_START}
        sources = [lineage.hashes.get(name) for name in _STARTING_WEIGHTS]
        engine = recipe.rollout.engine, recipe.rollout.max_age, recipe.train.backend
        self._sampling = files.digest_of(sources, model, recipe.seed, engine, placement)
        critic = recipe.critic and (recipe.critic.kind, recipe.critic.workers, lineage.hashes.get("critic model"))
        models = replace(recipe.model, name=""), critic, recipe.teachers, recipe.algorithm.spec.model_head
        self._model_outputs = files.digest_of(self._sampling, models, _layout(recipe))
        self._training = files.digest_of(self._model_outputs, _training(recipe, lineage))

        # In an offline run only the frozen models leave entries, unless its loss asks for the policy's own logprobs.
        asks_policy = any(query.model != "reference" for query in build_algorithm(recipe).queries.values())
        moves = recipe.on_policy or asks_policy or recipe.model.router_bias_update_rate
        self._follows_weights = bool(moves) and recipe.mode == "train"
        self._is_asynchronous = recipe.rollout.max_age > 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Journal, (self.folder,)  # Only the driver shares, so a worker gets the plain journal.

    def result(self, entry: str) -> FinishedEntry | None:
        if (done := super().result(entry)) is None and (source := self._place_of(entry)):
            return self._take(source, entry)
        return done

    def finish(self, entry: str, batch: Batch, metrics: Metrics | None = None) -> None:
        super().finish(entry, batch, metrics)
        if (batch.step <= 1 or self._room > 0) and (target := self._place_of(entry)):
            self._offer(target, entry, [other for other in batch.entries if other != entry])

    def reopen(self, batch: Batch) -> None:
        """Also withdraw the samples, whose failed episodes must be played again."""
        if shared := self._place_of(batch.entries[0]):
            files.remove_folder(shared.folder / batch.entries[0])
        self._directory.journal.reopen(batch)

    def _place_of(self, entry: str) -> Journal | None:
        """Return where the runs with the same weights and arithmetic keep this entry, or None if it is not shared."""
        stage, number = stage_of(entry).removeprefix("validate-"), entry.partition("/")[0].removeprefix("step-")
        if stage not in (*_SAMPLING, *_MODEL_OUTPUTS) or not number.isdecimal():
            return None
        trained = int(number) if stage != stage_of(entry) else int(number) - 1  # A validation follows its step.
        if trained and self._is_asynchronous:  # Timing decides which weights sampled what.
            return None
        weights = self._weights_after(trained if self._follows_weights and stage != "load" else 0)
        way = self._sampling if stage in _SAMPLING else self._model_outputs
        return self._shared.under(files.digest_of(way, weights, self._arithmetic())) if weights else None

    def _arithmetic(self, with_layout: bool = False) -> list[str]:
        """Return hashes of the software, processors and threads that have had a part in the run."""
        spans = (span.arithmetic or {} for span in self._directory.read_lineage().arithmetic)
        return sorted({files.digest_of({k: v for k, v in x.items() if with_layout or k != "layout"}) for x in spans})

    def _weights_after(self, step: int) -> str | None:
        """Return a hash of all that led to the weights after a step, or None if the sweep did not see every step.

        Each step's hash covers its record and the hash before it, which is stored because the journal is pruned.
        """
        if not step:
            return "initial"
        file, before = (self._shared.weights_file(self._run_id, x) for x in (step, step - 1))
        record, earlier = self.trained(step), _text_of(before) if step > 1 else "initial"
        if record is None or not earlier:
            return _text_of(file) if record is None else None
        weights = files.digest_of(earlier, self._training, self._arithmetic(with_layout=True), encode_step(record))
        if _text_of(file) != weights:
            files.write_atomically(file, weights.encode(), sync_folder=False)
            self._shared.weights_file(self._run_id, step - 2).unlink(missing_ok=True)
        return weights

    def _offer(self, target: Journal, entry: str, needs: Iterable[str]) -> None:
        if (target.folder / entry).exists():
            return
        self._link_images(self, entry, self._directory.images, self._shared.images)
        with files.replacing_folder(target.folder / entry) as folder:
            for file in files.files_in(self.folder / entry):
                files.link_or_copy(file, folder / file.name)
                self._room -= file.stat().st_size
            (folder / _MADE_FROM).write_text(self._content_of(needs))

    def _take(self, source: Journal, entry: str) -> FinishedEntry | None:
        try:
            done = source.result(entry)
            # Equal names do not promise equal samples: a GPU or a tool may have given this run other ones.
            if done is None or _text_of(source.folder / entry / _MADE_FROM) != self._content_of(done.needs):
                return None
            source.require_intact(entry, done)
            self._link_images(source, entry, self._shared.images, self._directory.images)
        except DamagedError:
            files.remove_folder(source.folder / entry)
            return None
        with files.replacing_folder(self.folder / entry) as folder:
            for file in files.files_in(source.folder / entry):
                if file.name != _MADE_FROM:
                    files.link_or_copy(file, folder / file.name)
        return done

    def _content_of(self, entries: Iterable[str]) -> str:
        groups = (file for entry in entries for file in sorted((self.folder / entry).glob("group-*")))
        return files.digest_of([files.hash_file(file) for file in groups])

    def _link_images(self, journal: Journal, entry: str, source: ImageStore, target: ImageStore) -> None:
        for sha256 in journal.media(entry) if self._has_images else ():
            if not target.path(sha256).exists():
                source.read(sha256)  # This raises if it is damaged.
                files.link_or_copy(source.path(sha256), target.path(sha256))


def _text_of(file: Path) -> str | None:
    return file.read_text(errors="replace") if file.is_file() else None
