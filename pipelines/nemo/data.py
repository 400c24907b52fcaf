"""Datasets, their prompts and rewards, and the chat template."""

import re
from typing import Any

from pawl.components.data.text import read_text
from pawl.pipelines.nemo import table
from pawl.pipelines.nemo.draft import Draft
from pawl.pipelines.nemo.rewards import NAMES

_PASSED_THROUGH = "{% for message in messages %}{{ message.content }}{% endfor %}"
_ON_THE_HUB = re.compile(r"hf://datasets/([^/]+/[^/]+)/(?:([^/*]+)/)?[^/]*")
_OF_A_DATASET = ("dataset_name", "processor", "env_name", "prompt_file", "system_prompt_file", *table.COLUMNS)
_OWN_REWARD = "write it as a function, and add pawl.environment='{type: python, function: FILE:NAME}'"


def translate_data(draft: Draft) -> int:
    """Returns how often the held-out set repeats its rows."""
    _template(draft)
    _length(draft)
    wants_validation = any(
        (draft.config.peek(f"{draft.section}.val_{x}") or 0) > 0 for x in ("period", "at_start", "at_end")
    )
    train = [_Dataset(draft, key) for key in draft.config.items("data.train")]
    held_out = [_Dataset(draft, key) for key in draft.config.items("data.validation") if wants_validation]
    if not wants_validation:
        draft.leave("the recipe never validates", "data.validation")
    draft.leave("each dataset has its own, or does not read them", "data.dataset_name", "data.prompt_file")
    draft.leave("each dataset has its own, or does not read them", *(f"data.default.{x}" for x in _OF_A_DATASET))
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
        _reward(draft, {dataset.get("env_name") for dataset in train + held_out})
    for dataset in train + held_out:
        draft.leave(
            "they name a folder, seed a split that Pawl makes by hash, or are not for this dataset",
            *(
                f"{dataset.key}.{x}"
                for x in (
                    "split_validation_size",
                    "seed",
                    "download_dir",
                    "env_name",
                    "prompt_file",
                    "system_prompt_file",
                )
            ),
        )
        if dataset in train and dataset.get("repeat", 1) != 1:
            draft.refuse(f"{dataset.key}.repeat", "raise max_num_epochs instead")
    repeats = {dataset.get("repeat", 1) for dataset in held_out}
    if len(repeats) > 1:
        draft.differ("data.validation", "its datasets are all repeated equally often")
    return min(repeats, default=1)


class _Dataset:
    def __init__(self, draft: Draft, key: str) -> None:
        self._draft, self.key = draft, key
        self.kind = str(self.get("dataset_name", "ResponseDataset")).lower()

    def get(self, name: str, default: Any = None) -> Any:
        """`data.default` fills its gaps."""
        own = f"{self.key}.{name}"
        return (
            self._draft.take(own)
            if self._draft.config.has(own)
            else self._draft.take(own, self._draft.take(f"data.default.{name}", default))
        )

    def source(self) -> dict[str, Any]:
        draft = self._draft
        if self.kind not in table.DATASETS:
            known = ", ".join(table.DATASETS)
            draft.refuse(self.key, f"Pawl has no dataset {self.get('dataset_name')}, only {known}")
            return {}
        if self.get("processor") not in table.PROCESSORS:
            draft.refuse(f"{self.key}.processor", f"Pawl has no counterpart of {self.get('processor')}")
        source, place = dict(table.DATASETS[self.kind]), self.get("data_path") or self.get("data_files")
        parts = {name: value for name in ("subset", "split") if (value := self.get(name))}
        if self.kind == "clevr-cogent" and parts.get("split") in table.CLEVR_SPLITS:
            source["name"] = table.CLEVR_SPLITS[parts.pop("split")]
        if self.kind in table.WITH_IMAGES and draft.samples:
            listed = draft.config.peek(f"env.{self.get('env_name')}.reward_functions") or []
            source["options"] = {"rewards": {reward["name"]: reward["weight"] for reward in listed}}
        if place and (found := _ON_THE_HUB.fullmatch(str(place))):
            source |= {"name": found[1], "subset": found[2]} | parts
        elif place:  # A file has no splits.
            source = {x: source[x] for x in source if x not in ("subset", "split")} | {"name": place}
            source |= (
                parts
                if re.fullmatch(r"[\w-]+/[\w.-]+", str(place))
                and not re.search(r"\.(jsonl?|csv|parquet|arrow)$", place)
                else {}
            )
        elif "name" in source:
            source |= parts
        else:
            draft.refuse(f"{self.key}.data_path", "it is required")
        is_built_in = "name" in table.DATASETS[self.kind]
        for theirs, ours in table.COLUMNS.items():
            if (column := self.get(theirs)) and (not is_built_in or ours in source):
                source[ours] = column
        if self.kind == "responsedataset" and (draft.has_own_reward or draft.reads_images):
            del source["transform"]  # The reward or the model may need the other columns.
        elif self.kind == "responsedataset":
            keys = {"input_key": source.pop("prompt_key", None), "output_key": source.pop("answer_key", None)}
            source["options"] = {name: column for name, column in keys.items() if column}
        if self.kind == "arrow_text":
            source["options"] = {
                "text_key": self.get("text_key", "text"),
                "characters": self.get("characters_per_sample"),
            }
            draft.set("data.overlong", "truncate")
        if draft.samples and (self.get("env_name", "math") != "math" or draft.has_own_reward):
            source.pop("answer_key", None)  # Only the maths reward is told the column.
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


def _length(draft: Draft) -> None:
    limit, most = draft.take("data.max_input_seq_length"), draft.values.get("model.max_length")
    if limit and limit < (most or limit + 1):
        key, value = ("data.max_prompt_length", limit - 1) if draft.samples else ("model.max_length", limit)
        draft.set(key, value, "data.max_input_seq_length")


def _template(draft: Draft) -> None:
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
    if "{" in template and not draft.samples:  # NeMo RL adds these to what the template has written.
        template = "{{ bos_token or '' }}" * (has_start and "bos_token" not in template) + template
        if has_end and not re.search(r"eos_token|<\|\w+\|>", template):
            template += "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"
    draft.set("model.chat_template", template, "policy.tokenizer.chat_template")


def _reward(draft: Draft, names: set[str | None]) -> None:
    draft.copy({"ALGO.max_rollout_turns": "rollout.episodes.max_turns"})
    name = "nemo_gym" if draft.take("env.should_use_nemo_gym") else next(iter(names), None) or "math"
    sections = {".".join(key.split(".")[:2]) for key in draft.config.leaves() if key.startswith("env.")}
    draft.leave("no dataset uses that environment", *sections - {f"env.{name}"})
    if draft.has_own_reward:
        draft.leave("pawl.environment takes their place", *sections)
        if name == "nemo_gym":
            draft.differ("env.nemo_gym", "tool calls are read as the model's chat template writes them, with no parser")
    elif len(names) > 1:
        draft.refuse(
            "data.train", "its datasets have several environments: set them with pawl.data.train.N.environment"
        )
    elif name == "math":
        verifier = draft.take("env.math.math_verify_impl", "hf_math_verify")
        draft.set("environment", {"type": "math", "workers": draft.take("env.math.num_workers", 1)}, "env.math")
        draft.differ("env.math", f"the final answer is found and compared by Pawl's rules, and not by {verifier}'s")
    elif name == "reward_model":
        scorer = {
            key: draft.take(f"env.reward_model.{theirs}")
            for key, theirs in (("model", "model_name"), ("precision", "precision"))
        }
        draft.set("environment", {"type": "reward_model"} | scorer, "env.reward_model")
        layout = (
            "dtensor_cfg",
            "resources",
            "batch_size",
            "max_grad_norm",
            "max_model_len",
            "processor",
            "reward_model_cfg.enabled",
        )
        draft.leave(
            "the reward model shares the trainer's devices, and reads whole samples",
            *(f"env.reward_model.{x}" for x in layout),
        )
        if draft.take("env.reward_model.tokenizer.name", scorer["model"]) != scorer["model"]:
            draft.refuse("env.reward_model.tokenizer.name", "in Pawl a reward model has its own tokenizer")
        if draft.take("env.reward_model.checkpoint_path"):
            draft.refuse("env.reward_model.checkpoint_path", "export it, and name the folder in model_name")
    elif (rewards := draft.config.peek(f"env.{name}.reward_functions")) and all(
        x.keys() == {"name", "weight"} and x["name"] in NAMES for x in rewards
    ):
        draft.take(f"env.{name}.reward_functions")
        draft.set(
            "environment", {"type": "python", "function": "pawl.pipelines.nemo.rewards:tagged_answer"}, f"env.{name}"
        )
        draft.differ(f"env.{name}", "its rewards are Pawl's versions, which have not been compared with NeMo RL's")
    elif name == "nemo_gym":
        advice = "pawl.environment='{type: nemo_gym, agents: {NAME: URL}}' pawl.rollout.endpoint={}"
        draft.refuse("env.nemo_gym", f"Pawl does not start Gym's servers. Start them, and add {advice}")
    else:
        draft.refuse(f"env.{name}", f"Pawl does not have this environment: {_OWN_REWARD}")
