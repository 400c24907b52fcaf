"""Tokenizers of each kind, tiny teachers that are each good at one task, and a way to ask them in this process."""

import json
from functools import cache

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from pawl.components.algorithms.base import build_algorithm
from pawl.components.distillation.host import TeacherHost
from pawl.components.distillation.teacher_head import TeacherHead
from pawl.components.records import Group
from tests.tiny import CHAT_TEMPLATE, SPECIAL, tiny_module, tiny_tokenizer, write_rows

CPU = torch.device("cpu")
WORDS = [
    *("the", "cats", "sat", "down", "copy", "next", "said", "2019", "17", "3.14", "   ", "\n\n", "\t"),
    *("caf\u00e9", "cafe\u0301", "na\u00efve", "\u00c5ngstr\u00f6m", "\u4f60\u597d", "\u4e16\u754c", "\ud55c\uae00"),
    *("\U0001f600", "\U0001f469\u200d\U0001f52c", "\ufb01n", "\uff11\uff12"),
]
OTHER_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} said\n{{ m.content }}<|system|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant said\n{% endif %}"
)
KINDS = ("bytes", "bytes_by_digit", "fallback", "lossy")
TASKS = {"copy": lambda digit: f"{digit}", "next": lambda digit: f"{(digit + 1) % 10}"}
REWARD = "def score(prompt, completion, row):\n    return float(completion.removesuffix('</s>') == row['completion'])\n"


def trained_tokenizer(kind, chat_template=CHAT_TEMPLATE):
    """Two byte-level BPEs, and SentencePiece's form with byte fallback and with a normaliser that loses text."""
    core = Tokenizer.from_str(_trained(kind))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=chat_template
    )


@cache
def _trained(kind):
    corpus = [f"{word} {word} {other}" for word in WORDS[: 18 if kind == "fallback" else None] for other in WORDS[:9]]
    alphabet = [*"abcdefghijklmnopqrstuvwxyz0123456789\n"]
    core = Tokenizer(models.BPE(unk_token="<pad>" if kind == "lossy" else None, byte_fallback=kind == "fallback"))
    if kind.startswith("bytes"):
        steps = [pre_tokenizers.Digits(individual_digits=True)] * (kind == "bytes_by_digit")
        core.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False)])
        core.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
    if kind == "lossy":
        core.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(Regex(" {2,}"), " ")])
    size = {"bytes": 380, "bytes_by_digit": 310}.get(kind, 100)
    options = {"special_tokens": SPECIAL, "initial_alphabet": alphabet, "show_progress": False}
    core.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=size, **options))
    stored = json.loads(core.to_str())
    vocabulary = stored["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256 * (kind == "fallback"))}
    return json.dumps(stored)


def save_model(folder, tokenizer, seed=0, tasks=(), family="llama", **changes):
    """With `tasks`, plain torch first teaches it those."""
    changes = {"vocab_size": len(tokenizer)} | ({"initializer_range": 0.02} if tasks else {}) | changes
    module = tiny_module(family, seed, **changes)
    if tasks:
        _teach(module, tokenizer, [row for task in tasks for row in task_rows(task)])
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def task_rows(task):
    return [{"prompt": f"{task} {digit}", "completion": TASKS[task](digit)} for digit in range(10)]


def _teach(module, tokenizer, rows):
    """With smoothed labels, so that it still has an opinion where a student strays."""
    turns = [
        [{"role": "user", "content": x["prompt"]}, {"role": "assistant", "content": x["completion"]}] for x in rows
    ]
    batch = tokenizer.apply_chat_template(turns, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)[:, 1:]
    optimizer = torch.optim.Adam(module.parameters(), 1e-2)
    for _ in range(120):
        optimizer.zero_grad()
        logits = module(**batch).logits[:, :-1]
        torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, label_smoothing=0.02).backward()
        optimizer.step()


def school(folder):
    """A recipe without an algorithm, for a blank student on both tasks, and the teachers by name."""
    (folder / "reward.py").write_text(REWARD)
    files = [str(write_rows(folder / f"{task}.jsonl", task_rows(task))) for task in TASKS]
    teachers = {task: save_model(folder / task, tiny_tokenizer(), 1, [task]) for task in TASKS}
    teachers["foreign"] = save_model(folder / "foreign", trained_tokenizer("bytes", OTHER_TEMPLATE), 2, TASKS)
    recipe = {
        "model": {
            "name": save_model(folder / "student", tiny_tokenizer(), 5),
            "precision": "float32",
        },
        "data": {"train": files, "validation": files},
        "train": {"optimizer": {"lr": 3e-3}},
        "resources": {"gpus_per_node": 0},
        "logging": {"register": False},
    }
    return recipe, teachers


class LocalTeachers:
    """A recipe's teachers in this process, and its algorithm with their output layers."""

    def __init__(self, inputs, device=CPU):
        recipe, images = inputs.recipe, inputs.image_inputs.store if inputs.image_inputs else None
        self.hosts = {
            index: TeacherHost(
                recipe, inputs.model, inputs.algorithm.teachers, inputs.algorithm.teacher_cache, index, device, images
            )
            for index in inputs.algorithm.teacher_hosts
        }
        infos = enumerate(inputs.algorithm.teachers if recipe.algorithm.spec.needs_teacher_heads else ())
        heads = [TeacherHead(n, recipe.teachers[n], self.hosts[x.host].head().to(device), x.matrix) for n, x in infos]
        self.algorithm = build_algorithm(recipe, heads)

    def teach(self, groups):
        for host in self.hosts.values():
            notes = host.annotate(groups)
            groups = [Group(group.prompt, tuple(x.annotated(notes[x.id]) for x in group.samples)) for group in groups]
        return groups
