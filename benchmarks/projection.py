"""Measures `pawl projection build` for 130,000 and 150,000 tokens: `python -m benchmarks.projection`.

The tokenizers are byte-level BPEs trained on made-up words. They share few tokens, which is the most work.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast


def save_tokenizer(folder, size):
    chooser, core = random.Random(size), Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    words = (" " + "".join(chooser.choices("abcdefghiklmnoprstuéж中", k=chooser.randint(3, 10))) for _ in range(size))
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": ["</s>"]}
    core.train_from_iterator(words, trainers.BpeTrainer(vocab_size=size, show_progress=False, **options))
    assert core.get_vocab_size() == size
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        pair = [save_tokenizer(Path(scratch, str(size)), size) for size in (130_000, 150_000)]
        began = time.monotonic()
        command = subprocess.Popen([sys.executable, "-m", "pawl.cli", "projection", "build", *pair], cwd=scratch)
        _, status, usage = os.wait4(command.pid, 0)
        print(f"{time.monotonic() - began:.0f} s, {usage.ru_maxrss / 1e6:.2f} GB, exit status {status}")
