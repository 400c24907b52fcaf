"""Projection matrices: what they hold, their files, and the commands."""

import json
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import torch

from pawl import pipelines
from pawl.cli.main import main
from pawl.components.distillation.projection import read_projection
from pawl.components.distillation.projection_building import build_projection
from pawl.components.distillation.vocabulary import Vocabulary
from pawl.components.errors import InputError
from tests.teachers import KINDS, OTHER_TEMPLATE, trained_tokenizer


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokenizers")
    for kind in KINDS:
        trained_tokenizer(kind).save_pretrained(root / kind)
    return {kind: str(root / kind) for kind in KINDS}


@pytest.fixture
def built(folders, tmp_path):
    pipelines.build_projection(folders["bytes"], folders["fallback"], path := tmp_path / "matrix.safetensors")
    return path


def test_it_is_the_top_of_the_dense_matrix():
    student, teacher = (Vocabulary(trained_tokenizer(kind), kind) for kind in KINDS[:2])
    dense = np.zeros((len(student), len(teacher)))
    for source, target, table in ((student, teacher, dense), (teacher, student, dense.T)):
        for id in range(len(source)):
            text = source.tokenizer.decode([id])
            pieces = target.tokenizer.encode(text, add_special_tokens=False)[:4] * ("\ufffd" not in text)
            np.add.at(table[id], pieces, 0.1 ** np.arange(len(pieces)) / (0.1 ** np.arange(len(pieces))).sum())
    theirs, matrix, several = teacher.tokenizer.get_vocab(), build_projection(student, teacher, 3), 0
    for token, id in student.tokenizer.get_vocab().items():
        if token in theirs:
            assert (matrix.indices[id].tolist(), matrix.weights[id].tolist()) == ([theirs[token], -1, -1], [1, 0, 0])
        elif "\ufffd" not in student.tokenizer.decode([id]):
            top = np.sort(dense[id])[::-1][:3]
            np.testing.assert_allclose(matrix.weights[id], top / top.sum(), atol=1e-6)
            np.testing.assert_allclose((dense[id][matrix.indices[id]] * (matrix.indices[id] >= 0)), top, atol=1e-9)
            several += 1
    assert several > 20


@pytest.mark.parametrize(("own", "other"), [*permutations(KINDS, 2)])
def test_rows_are_distributions_whose_heaviest_token_begins_alike(own, other):
    student, teacher = (
        Vocabulary(trained_tokenizer(own), own),
        Vocabulary(trained_tokenizer(other, OTHER_TEMPLATE), other),
    )
    matrix = build_projection(student, teacher, 4)
    filled = matrix.indices[:, 0] >= 0
    np.testing.assert_allclose(matrix.weights.sum(1), filled, atol=1e-6)
    assert filled.all() or other == "lossy"
    for id in set(np.flatnonzero(filled).tolist()) - student.special:
        first, second = student.pieces[id], teacher.pieces[matrix.indices[id, 0]]
        assert first.startswith(second) or first in second
    assert teacher.pieces[matrix.indices[student.tokenizer.eos_token_id, 0]] == b"<|system|>"  # It ends its turns so.


def test_the_commands_build_the_same_bytes_again_and_show_rows(folders, built, tmp_path, capsys):
    again = tmp_path / "new/again.safetensors"
    assert main(["projection", "build", folders["bytes"], folders["fallback"], "--output", str(again)]) == 0
    assert again.read_bytes() == built.read_bytes() and "lead to several" in capsys.readouterr().out
    assert main(["projection", "show", str(built), " cats", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert [row["text"] for row in shown["rows"]] == [" cats"] and " cats".startswith(shown["rows"][0]["to"][0]["text"])
    assert (
        sum(shown["coverage"][kind] for kind in ("one_to_one", "to_several", "to_none")) == shown["student"]["tokens"]
    )


def test_building_overwrites_only_its_own_kind_of_file(folders, built, tmp_path):
    assert pipelines.build_projection(folders["bytes"], folders["lossy"], built, top_k=2)["top_k"] == 2
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="is not this command's earlier output"):
        pipelines.build_projection(folders["bytes"], folders["lossy"], tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize("side", ["student", "teacher"])
def test_another_tokenizer_is_refused(folders, built, side):
    with pytest.raises(InputError, match=f"the {side} .* has another tokenizer.*pawl projection build"):
        pipelines.show_projection(built, **{side: folders["bytes_by_digit"]})


def test_damage_is_found(built):
    whole = built.read_bytes()
    for content in (b"", whole[:40], whole[:-1], whole[:-2] + b"\x01\x02", whole.replace(b"projection", b"projectiom")):
        built.write_bytes(content)
        with pytest.raises(InputError, match=r"matrix\.safetensors (is damaged|does not match)"):
            read_projection(built)


@pytest.mark.parametrize("zipped", [True, False])
def test_nemo_s_files_load_and_are_checked_by_their_rows(folders, built, tmp_path, zipped):
    own, path = read_projection(built), tmp_path / "nemo.pt"
    stored = {"indices": torch.tensor(own.indices).long(), "likelihoods": torch.tensor(own.weights).double()}
    stored |= {
        "student_model_id": folders["bytes"],
        "teacher_model_id": folders["fallback"],
        "enable_scale_trick": True,
    }
    torch.save(stored, path, _use_new_zipfile_serialization=zipped)
    assert pipelines.show_projection(path)["rows"] == pipelines.show_projection(built)["rows"]
    with pytest.raises(InputError, match="exact matches hold"):
        pipelines.show_projection(path, teacher=folders["lossy"])
    faults = {"must hold integer": {"indices": None}, "must both be": {"likelihoods": torch.ones(3)}}
    for message, change in (faults | {"row 0 has": {"likelihoods": -stored["likelihoods"]}}).items():
        torch.save(stored | change, path)
        with pytest.raises(InputError, match=message):
            read_projection(path)


def test_pickled_code_is_not_run(tmp_path):
    class Touching:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"indices": Touching()}, tmp_path / "nemo.pt")
    with pytest.raises(InputError, match="None of it was run"):
        read_projection(tmp_path / "nemo.pt")
    assert not (tmp_path / "ran").exists()
