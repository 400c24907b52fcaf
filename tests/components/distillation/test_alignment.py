"""Aligning two tokenisations of a text, on random texts of all the awkward kinds."""

import random
from itertools import product

import numpy as np
import pytest
from transformers import AutoTokenizer

from pawl.components.chat.rendering import Renderer
from pawl.components.distillation.alignment import align_by_bytes, align_like_nemo
from pawl.components.distillation.translation import Translator
from pawl.components.distillation.vocabulary import Vocabulary
from pawl.components.errors import InputError
from pawl.components.models.files import ModelInfo
from pawl.components.records import Sample
from pawl.components.rows.messages import Conversation, say
from tests.teachers import KINDS, OTHER_TEMPLATE, WORDS, trained_tokenizer

_REAL = (
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
)
_LOSSY = ("lossy", *_REAL[2:])
PAIRS = [*product(KINDS, KINDS), *(pytest.param(*x, marks=pytest.mark.pretrained) for x in product(_REAL, _REAL))]


def translator(student, teacher, max_length=4096, template=None):
    def load(kind):
        return trained_tokenizer(kind, template) if kind in KINDS else AutoTokenizer.from_pretrained(kind)

    own, theirs = Vocabulary(load(student), student), Vocabulary(load(teacher), teacher)
    info = ModelInfo(None, None, max_length, len(theirs), (), "", None, len(theirs))
    return Translator(own, {own.tokenizer.eos_token_id}, theirs, Renderer(theirs.tokenizer, {}), info)


def sample_of(*parts, **options):
    """Its parts are read and trained in turn."""
    mask = np.concatenate([np.full(len(part), index % 2 == 1) for index, part in enumerate(parts)])
    return Sample("0", 0, np.concatenate(parts).astype(int), mask, **options)


def encode(vocabulary, text):
    return vocabulary.tokenizer.encode(text, add_special_tokens=False)


def scored(translation):
    return [id for passage in translation.passages for id in passage.token_ids[passage.loss_mask].tolist()]


@pytest.mark.parametrize(("student", "teacher"), PAIRS)
def test_chunks_cover_both_sides_spell_the_same_and_cannot_be_cut_further(student, teacher):
    bridge, chooser, exact, total = translator(student, teacher), random.Random(0), 0, 0
    own, theirs = bridge.student, bridge.teacher
    for _ in range(40):
        words = chooser.choices([*WORDS, "<s>", "<|user|>", "<|im_start|>"], k=chooser.randint(1, 12))
        text = " so" + "".join(chooser.choice(["", " ", " "]) + word for word in words)
        turn = encode(own, text)
        translation = bridge.translate(sample_of(encode(own, "the"), [*turn, own.tokenizer.eos_token_id]))
        *chunks, end = translation.chunks
        *ids, its_end = scored(translation)
        assert (end.student, its_end) == (range(len(turn), len(turn) + 1), theirs.tokenizer.eos_token_id)
        assert [at for chunk in chunks for at in chunk.student] == [*range(len(turn))]
        assert [at for chunk in chunks for at in chunk.teacher] == [*range(len(ids))]
        if student not in _LOSSY:
            assert b"".join(own.spell(turn)) == text.encode()
        for chunk in chunks:
            first, second = own.spell(turn[at] for at in chunk.student), theirs.spell(ids[at] for at in chunk.teacher)
            assert chunk.is_exact == (b"".join(first) == b"".join(second))
            exact, total = exact + chunk.is_exact, total + 1
            if teacher not in _LOSSY:
                inner = [{len(b"".join(side[:cut])) for cut in range(1, len(side))} for side in (first, second)]
                assert not inner[0] & inner[1]
    # A normaliser spoils the chunks that it touches, and must not throw the others out of step.
    assert exact == total if teacher not in _LOSSY else 0.5 * total < exact


@pytest.mark.parametrize("teacher", KINDS)
def test_any_ids_that_a_student_may_sample_can_be_aligned(teacher):
    bridge, chooser = translator("bytes", teacher), np.random.default_rng(0)
    for _ in range(60):
        turn = chooser.integers(0, len(bridge.student) + 5, chooser.integers(1, 20))  # Padding rows too.
        translation = bridge.translate(sample_of([7], turn))
        assert [at for chunk in translation.chunks for at in chunk.student] == [*range(len(turn))]
        assert [at for chunk in translation.chunks for at in chunk.teacher] == [*range(len(scored(translation)))]


def test_a_long_text_takes_a_bounded_number_of_looks_at_each_token():
    class Counting(list):
        looks = 0

        def __getitem__(self, span):
            Counting.looks += len(found := super().__getitem__(span))
            return found

    chunks = align_by_bytes(Counting([b"ab", b"c"] * 20_000), Counting([b"a", b"bc"] * 20_000))
    assert len(chunks) == 20_000 and Counting.looks == 80_000


def test_the_teacher_is_prompted_by_its_own_template_and_ends_each_turn_in_its_own_way():
    bridge = translator("bytes", "bytes_by_digit", template=OTHER_TEMPLATE)
    parts = [encode(bridge.student, x) for x in ("<s><|user|>copy", "17</s>", "<|user|>next", "2019 sat</s>")]
    turns = [say("user", "copy"), say("assistant", "17"), say("user", "next")]
    histories = [Conversation(turns[:1]), Conversation(turns)]
    decode = bridge.teacher.tokenizer.decode

    def read(*arguments):
        passages = bridge.translate(sample_of(*parts), *arguments).passages
        return [(decode(x.token_ids[~x.loss_mask]), decode(x.token_ids[x.loss_mask])) for x in passages]

    first = "user said\ncopy<|system|>\nassistant said\n"
    second = f"{first}17<|system|>\nuser said\nnext<|system|>\nassistant said\n"
    assert read(histories) == [(first, "17<|system|>"), (second, "2019 sat<|system|>")]
    assert [prompt for prompt, _ in read()] == ["<s><|user|>copy", "<s><|user|>copy17</s><|user|>next"]


def test_what_was_cut_off_or_is_beyond_the_teacher_s_context_has_no_chunk():
    bridge = translator("bytes", "bytes_by_digit")
    parts = encode(bridge.student, "the"), encode(bridge.student, " 2019 17 cats")
    whole = bridge.translate(sample_of(*parts)).chunks
    assert bridge.translate(sample_of(*parts, finish_reason="length")).chunks == whole[:-1]
    short = translator("bytes", "bytes_by_digit", max_length=len(encode(bridge.teacher, "the")) + 6)
    translation = short.translate(sample_of(*parts))
    assert translation.chunks == whole[:1] and len(scored(translation)) == 6
    assert translator("bytes", "bytes_by_digit", max_length=1).translate(sample_of(*parts)).passages == []


def test_nemo_s_alignment_covers_both_sides_and_mends_chunks_that_only_join_equally():
    found = align_like_nemo(["ab", "cd", "e", "f", "g"], ["a", "bcd", "e", "f", "g"])
    assert [(len(x.student), len(x.teacher), x.is_exact) for x in found] == [(2, 2, True), *[(1, 1, True)] * 3]
    chooser = random.Random(0)
    for _ in range(100):
        sides = [chooser.choices(["a", "b", "ab", "ba", "aba", "c"], k=chooser.randint(0, 14)) for _ in range(2)]
        chunks = align_like_nemo(*sides)
        for index, side in enumerate(sides):
            assert [at for chunk in chunks for at in chunk[index]] == [*range(len(side))]


def test_a_tokenizer_whose_tokens_do_not_spell_their_text_is_refused():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({"a": 0, "tokenised": 1, "12": 2}, "a"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    with pytest.raises(InputError, match=r"words: .*byte-level BPE or SentencePiece"):
        Vocabulary(PreTrainedTokenizerFast(tokenizer_object=core), "words")


def test_a_space_that_sentencepiece_puts_into_a_word_is_no_exact_match():
    bridge = translator("bytes", "fallback")
    translation = bridge.translate(sample_of(encode(bridge.student, "the ca"), encode(bridge.student, "ts sat")))
    assert not translation.chunks[0].is_exact and translation.chunks[-1].is_exact
