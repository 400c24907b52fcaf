"""Translation of NeMo RL's datasets, their prompts and rewards, and the chat template."""

import re
from typing import Any

from pawl.components.core.text import read_text
from pawl.pipelines.nemo import table
from pawl.pipelines.nemo.draft import RecipeDraft
from pawl.pipelines.nemo.environments import MATHS, reward_weights, translate_environment

_PASSED_THROUGH = "{% for message in messages %}{{ message.content }}{% endfor %}"
_ON_THE_HUB = re.compile(r"hf://datasets/([^/]+/[^/]+)/(?:([^/*]+)/)?[^/]*")
_DATASET_KEYS = ("dataset_name", "processor", "env_name", "prompt_file", "system_prompt_file", *table.COLUMNS)
_UNUSED_KEYS = ("split_validation_size", "seed", "download_dir", "env_name", "prompt_file", "system_prompt_file")


def translate_data(draft: RecipeDraft) -> int:
    """Translate the data and reward sections, and return how often the held-out set repeats its rows."""
    _template(draft)
    _length(draft)
    validates = any((draft.config.peek(f"{draft.section}.val_{x}") or 0) > 0 for x in ("period", "at_start", "at_end"))
    train = [_Dataset(draft, key) for key in draft.config.items("data.train")]
    held_out = [_Dataset(draft, key) for key in draft.config.items("data.validation") if validates]
    if not validates:
        draft.leave("the recipe never validates", "data.validation")
    shadowed = "dataset_name", "prompt_file", *(f"default.{name}" for name in _DATASET_KEYS)
    draft.leave("each dataset has its own, or does not read them", *shadowed, within="data.")
    if not train:
        draft.refuse("data.train", "it is required")
    for role, datasets in (("train", train), ("validation", held_out)):
        if sources := [dataset.source() for dataset in datasets]:
            draft.set(f"data.{role}", sources if len(sources) > 1 else sources[0], f"data.{role}")
    sizes = {dataset.get("split_validation_size") or 0 for dataset in train if dataset.kind in table.SPLITTABLE}
    if any(sizes) and held_out:
        draft.differ("data.train.split_validation_size", "with data.validation, no training rows are held out")
    elif any(sizes):
        draft.set("data.validation_split", max(sizes), "data.train.split_validation_size")
        draft.differ("data.train.split_validation_size", "the held-out rows are chosen by their prompts' hashes")
    if draft.samples:
        translate_environment(draft, {dataset.get("env_name") for dataset in train + held_out})
    for dataset in train + held_out:
        reason = "they name a folder, seed a split that Pawl makes by hash, or are not for this dataset"
        draft.leave(reason, *_UNUSED_KEYS, within=f"{dataset.key}.")
        if dataset in train and dataset.get("repeat", 1) != 1:
            draft.refuse(f"{dataset.key}.repeat", "raise max_num_epochs instead")
    repeats = {dataset.get("repeat", 1) for dataset in held_out}
    if len(repeats) > 1:
        draft.differ("data.validation", "its datasets are all repeated equally often")
    return min(repeats, default=1)


class _Dataset:
    def __init__(self, draft: RecipeDraft, key: str) -> None:
        self._draft, self.key = draft, key
        self.kind = str(self.get("dataset_name", "ResponseDataset")).lower()

    def get(self, name: str, default: Any = None) -> Any:
        """Read one of the dataset's settings, falling back on `data.default`."""
        key = f"{self.key}.{name}"
        if self._draft.config.has(key):
            return self._draft.take(key)
        return self._draft.take(key, self._draft.take(f"data.default.{name}", default))

    def source(self) -> dict[str, Any]:
        """Return the dataset as a Pawl data source."""
        draft = self._draft
        if self.kind not in table.DATASETS:
            known = ", ".join(table.DATASETS)
            draft.refuse(self.key, f"Pawl has no dataset {self.get('dataset_name')}, only {known}")
            return {}
        if self.get("processor") not in table.PROCESSORS:
            draft.refuse(f"{self.key}.processor", f"Pawl has no counterpart of {self.get('processor')}")
        source, path = dict(table.DATASETS[self.kind]), self.get("data_path") or self.get("data_files")
        parts = {name: value for name in ("subset", "split") if (value := self.get(name))}
        if self.kind == "clevr-cogent" and parts.get("split") in table.CLEVR_SPLITS:
            source["name"] = table.CLEVR_SPLITS[parts.pop("split")]
        if self.kind in table.WITH_IMAGES and draft.samples:
            listed = draft.config.peek(f"env.{self.get('env_name')}.reward_functions") or []
            source["options"] = {"rewards": reward_weights(listed)}
        if self.kind == "mmpr-tiny":
            source["options"] = source.get("options", {}) | {"folder": self.get("download_dir", "mmpr-tiny")}
        if path and (found := _ON_THE_HUB.fullmatch(str(path))):
            source |= {"name": found[1], "subset": found[2]} | parts
        elif path:  # A file has no subset or split, but a Hub id has.
            source = {x: source[x] for x in source if x not in ("subset", "split")} | {"name": path}
            if re.fullmatch(r"[\w-]+/[\w.-]+", str(path)) and not re.search(r"\.(jsonl?|csv|parquet|arrow)$", path):
                source |= parts
        elif "name" in source:
            source |= parts
        else:
            draft.refuse(f"{self.key}.data_path", "it is required")
        is_built_in = "name" in table.DATASETS[self.kind]
        for theirs, ours in table.COLUMNS.items():
            if (column := self.get(theirs)) and (not is_built_in or ours in source):
                source[ours] = column
        if self.kind == "responsedataset" and (draft.has_custom_reward or draft.reads_images):
            del source["transform"]  # The reward or the model may need the other columns.
        elif self.kind == "responsedataset":
            keys = {"input_key": source.pop("prompt_key", None), "output_key": source.pop("answer_key", None)}
            source["options"] = {name: column for name, column in keys.items() if column}
        if self.kind == "arrow_text":
            text_key, characters = self.get("text_key", "text"), self.get("characters_per_sample")
            source["options"] = {"text_key": text_key, "characters": characters}
            draft.set("data.overlong", "truncate")
        if draft.samples and (self.get("env_name", "math") not in MATHS or draft.has_custom_reward):
            source.pop("answer_key", None)  # Only the maths reward reads this column.
        for name, usual in (("tool_key", "tools"), ("system_key", "system")):
            if self.get(name, usual) != usual:
                draft.refuse(f"{self.key}.{name}", f"Pawl reads the column {usual}")
        return source if self.kind == "arrow_text" else source | self._prompts()

    def _prompts(self) -> dict[str, str]:
        def text(name: str) -> str | None:
            file = self.get(name)
            return read_text(self._draft.config.file(f"{self.key}.{name}", file)) if file else None

        template, system = text("prompt_file"), text("system_prompt_file") or self.get("system_prompt")
        try:
            template = template and template.format("{prompt}")
        except (IndexError, KeyError, ValueError):
            self._draft.refuse(f"{self.key}.prompt_file", "it must have one {}, and its other braces doubled")
        return {key: value for key, value in {"prompt_template": template, "system_prompt": system}.items() if value}


def _length(draft: RecipeDraft) -> None:
    limit, most = draft.take("data.max_input_seq_length"), draft.values.get("model.max_length")
    if limit and limit < (most or limit + 1):
        key, value = ("data.max_prompt_length", limit - 1) if draft.samples else ("model.max_length", limit)
        draft.set(key, value, "data.max_input_seq_length")


def _template(draft: RecipeDraft) -> None:
    name = draft.take("policy.tokenizer.name")
    if name not in (None, draft.values.get("model.name")):
        draft.set("model.tokenizer", name, "policy.tokenizer.name")
    template = draft.config.take("policy.tokenizer.chat_template", "default")
    template = _PASSED_THROUGH if template is None else template
    has_start, has_end, has_header = (draft.take(f"data.add_{x}", True) for x in ("bos", "eos", "generation_prompt"))
    if template == "default" or template == f"{draft.values.get('model.name')}/chat_template.jinja":
        if not has_header:
            draft.differ("data.add_generation_prompt", "the header of the assistant's turn carries no loss")
        return
    if "{" in template and not draft.samples:  # NeMo RL adds BOS and EOS around the template's output.
        if has_start and "bos_token" not in template:
            template = "{{ bos_token or '' }}" + template
        if has_end and not re.search(r"eos_token|<\|\w+\|>", template):
            template += "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"
    draft.set("model.chat_template", template, "policy.tokenizer.chat_template")
