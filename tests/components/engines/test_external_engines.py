"""The real vLLM and SGLang, on a CPU. They start slowly, so the tests of a class share one, and the last may end it."""

import json
import os
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from pawl.components.config.engine import EngineSettings, SpeculationSettings
from pawl.components.engines import external, external_engines
from pawl.components.engines.base import Request
from pawl.components.engines.external.environment import child_variables
from pawl.components.engines.spec import EngineLaunch
from pawl.components.errors import InputError, PawlError, WorkerLostError
from pawl.components.records import Sampling
from tests.engine_contract import PROMPTS, EngineContract, Subject, assert_exact, changed, install, requests, tokens
from tests.external_engines import MAX_LENGTH, assert_gone, engine_arguments, engine_python, family_of, started
from tests.reference import plain_distribution
from tests.tiny import EOS, VOCAB_SIZE, save_tiny_model, tiny_module

VLLM, SGLANG = (pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("vllm", "sglang"))


@pytest.fixture(scope="class", params=[VLLM, SGLANG])
def engine_type(request):
    return request.param


@pytest.fixture(scope="class")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


def assert_local(engine):
    """Every process is one that a kill of the group reaches, and has sockets only on loopback."""
    for process in family_of(engine.process.pid):
        assert os.getpgid(process.pid) == engine.process.pid
        for connection in process.net_connections("inet"):
            assert {end.ip for end in (connection.laddr, connection.raddr) if end} <= {"127.0.0.1", "::1"}


class TestTiedWeights(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, engine_type, folder):
        save_tiny_model(folder, "qwen2", seed=3)
        (folder / "model.safetensors").unlink()
        with started(folder, engine_type) as engine:
            install(engine, module := tiny_module("qwen2"))
            yield Subject(engine, module)

    def test_cached_prefixes_do_not_outlive_their_weights(self, updated):
        asked = [Request(PROMPTS[0] * 7, seed, 3) for seed in range(2)]  # Longer than a block of the cache.
        updated.engine.generate(asked)
        install(updated.engine, newer := changed(updated.module, 1))
        assert_exact(newer, asked, updated.engine.generate(asked))

    def test_an_update_that_was_given_up_leaves_nothing_behind(self, updated):
        for name, tensor in list(changed(updated.module, 2).named_parameters())[:3]:  # Part of a joined tensor.
            updated.engine.load_weights({name: tensor})
        install(updated.engine, newer := changed(updated.module, 1))
        assert_exact(newer, requests(samples=1), updated.engine.generate(requests(samples=1)))

    def test_the_same_weights_in_mid_generation_change_no_token(self, subject):
        asked = [Request(prompt, 5, 12) for prompt in PROMPTS]
        unbroken = tokens(subject.engine.generate(asked))
        subject.engine.submit(dict(enumerate(asked)))
        finished = subject.engine.step()
        install(subject.engine, subject.module)
        while subject.engine.is_busy:
            finished |= subject.engine.step()
        assert tokens(finished[index] for index in range(len(asked))) == unbroken

    def test_the_models_own_end_token_stops_only_a_request_that_names_it(self, subject):
        asked = [Request(PROMPTS[2], seed, 20, Sampling(2.0)) for seed in range(12)]
        completions = subject.engine.generate(asked)
        assert any(EOS in ids[:-1] for ids in tokens(completions))
        assert {len(ids) for ids in tokens(completions)} == {20}
        assert_exact(subject.module, asked, completions)

    def test_neighbours_with_other_settings_change_nothing(self, subject):
        settings = [Sampling(), Sampling(0), Sampling(0.7, top_k=1), Sampling(top_k=500), Sampling(top_p=0.5)]
        asked = [Request(PROMPTS[0], 9, 6, sampling) for sampling in settings]
        together = subject.engine.generate(asked)
        assert_exact(subject.module, asked, together)
        assert tokens(together) == [tokens(subject.engine.generate([request]))[0] for request in asked]

    def test_a_banned_token_is_removed_before_top_k(self, subject):
        with torch.no_grad():
            best, ranked = subject.module(torch.tensor([PROMPTS[0]])).logits[0, -1].topk(3)
        banned = (int(ranked[0]),)
        samplings = [Sampling(0, banned_ids=banned), *[Sampling(top_k=2, banned_ids=banned)] * 6]
        greedy, *drawn = subject.engine.generate([Request(PROMPTS[0], n, 1, x) for n, x in enumerate(samplings)])
        assert tokens([greedy]) == [[ranked[1]]]
        expected = dict(zip(ranked[1:].tolist(), best[1:].log_softmax(0).tolist(), strict=True))
        assert [x.logprobs[0] for x in drawn] == pytest.approx([expected[x.token_ids[0]] for x in drawn], abs=1e-4)

    def test_a_sequence_may_fill_the_longest_length(self, subject):
        asked = [Request((7,) * (MAX_LENGTH - count), 0, count) for count in (1, 4)]
        assert [len(ids) for ids in tokens(subject.engine.generate(asked))] == [1, 4]

    @pytest.mark.parametrize("name", ["model.norm.weight", "model.stranger.weight"])
    def test_a_weight_of_another_model_is_refused(self, subject, name):
        with pytest.raises(PawlError, match=name):
            subject.engine.load_weights({name: torch.zeros(64)})

    def test_a_killed_child_is_a_lost_worker(self, subject):
        assert_local(subject.engine)
        processes = family_of(subject.engine.process.pid)
        subject.engine.submit({0: Request(PROMPTS[0], 0, 50)})
        subject.engine.step()
        processes[0].kill()
        with pytest.raises(WorkerLostError, match="died"):
            subject.engine.step()
        assert_gone(processes)


class TestExpertsOnTwoRanks:
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, engine_type, folder):
        with started(save_tiny_model(folder, "qwen3_moe", seed=3), engine_type, tensor_parallel=2) as engine:
            with pytest.raises(PawlError, match="before it had"):
                engine.generate([Request(PROMPTS[0], 0, 1)])
            module = tiny_module("qwen3_moe")
            engine.load_weights(module.state_dict())
            engine.commit_weights(1)
            engine.step()
            yield Subject(engine, module)

    updated = EngineContract.updated
    test_sampling = EngineContract.test_logprobs_are_those_of_each_requests_own_distribution
    test_updates = EngineContract.test_each_token_has_the_logprob_of_its_own_version_after_updates_in_mid_generation

    def test_a_stopped_rank_is_a_lost_worker(self, subject):
        assert_local(subject.engine)
        processes = family_of(subject.engine.process.pid)
        ranks = [process for process in processes if "TP" in " ".join(process.cmdline()[:1])]
        assert len(ranks) == 2
        ranks[1].send_signal(signal.SIGSTOP)
        subject.engine.process.timeout = 3
        with pytest.raises(WorkerLostError, match="no progress for 3 s"):
            subject.engine.generate(requests())
        assert_gone(processes)


def test_evaluation_reads_the_folder_and_none_of_its_sampling_defaults(engine_type, folder):
    save_tiny_model(folder)
    defaults = {"do_sample": True, "temperature": 0.3, "top_k": 2, "top_p": 0.5, "repetition_penalty": 1.9}
    (folder / "generation_config.json").write_text(json.dumps(defaults | {"eos_token_id": list(range(20))}))
    with started(folder, engine_type, blank=False, fp8={}) as engine:
        processes = family_of(engine.process.pid)
        completions = engine.generate(requests())
    assert_exact(tiny_module(), requests(), completions)
    assert all(x.finish_reason == "length" or x.token_ids[-1] in (EOS, 11) for x in completions)
    assert_gone(processes)
    assert not engine.process.log.exists()


def test_an_unknown_option_is_refused_in_the_engines_words(engine_type, folder):
    with pytest.raises(InputError, match=r"did not start: .*no_such_option"):
        started(save_tiny_model(folder), engine_type, options={"no_such_option": 1})


@pytest.mark.sglang
def test_sglang_refuses_a_model_whose_dense_layers_it_would_take_for_experts(folder):
    with pytest.raises(InputError, match="dense layers"):
        started(save_tiny_model(folder, "qwen3_moe", mlp_only_layers=[1]), "sglang", blank=False)


def save_drafter(folder, method):
    if method == "draft_model":
        changed(tiny_module(), 7).save_pretrained(folder)
        return folder
    head = tiny_module(num_hidden_layers=1)
    head.config.architectures = ["LlamaForCausalLM"]
    head.config.save_pretrained(folder)
    layer = {name: x for name, x in head.model.state_dict().items() if "layers" in name and "input_" not in name}
    save_file(layer | {"fc.weight": torch.eye(32, 64)}, folder / "model.safetensors")
    return folder


@pytest.mark.vllm
@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle"])
def test_vllm_drafts_leave_logprobs_and_distribution_as_they_are(tmp_path, method):
    speculation = {"method": method, "tokens": 2}
    if method == "ngram":
        speculation["ngram_min"] = 1
    else:
        speculation["model"] = str(save_drafter(tmp_path / "drafter", method))
    with started(save_tiny_model(tmp_path / "model"), "vllm", speculation=speculation) as engine:
        install(engine, module := tiny_module())
        sampling, prompt = Sampling(0.8, top_k=3), tuple(range(3, VOCAB_SIZE))
        asked = [Request(prompt, seed, 3, sampling) for seed in range(120)]
        asked += [replace(request, sampling=Sampling(0)) for request in requests(samples=1)]
        completions = engine.generate(asked)
        counts = engine.take_counts()
        assert not engine.take_counts()
    assert_exact(module, asked, completions)
    assert 0 < counts["accepted_tokens"] < counts["drafted_tokens"]
    # The second token is the first that is drafted. Its rank among the three must have the frequency that it should.
    ids = torch.tensor([[*prompt, *sampled] for sampled in tokens(completions[:120])])
    with torch.no_grad():
        chances, ranked = plain_distribution(module(ids).logits[:, -3], sampling).exp().topk(3)
    surplus = (ranked == ids[:, -2:-1]).sum(0) - chances.sum(0)
    assert (surplus.abs() / (chances * (1 - chances)).sum(0).sqrt()).max() < 3.5


FIELDS = {
    "vllm": """
import child.cpu.torchvision_fix
from dataclasses import fields
from vllm import EngineArgs
from vllm.config import SpeculativeConfig
from vllm.config.speculative import SpeculativeMethod
names = [field.name for kind in (EngineArgs, SpeculativeConfig) for field in fields(kind)]
print(*names, *typing.get_args(SpeculativeMethod))
""",
    "sglang": """
import child.cpu.sglang_stand_ins
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
print(*ServerArgs.__struct_fields__, *SpeculativeAlgorithm.__members__)
""",
}


def test_the_engine_knows_every_name_that_a_gpu_would_be_given(engine_type):
    python = engine_python(engine_type)
    variables = child_variables(external_engines()[engine_type], python, False, (), 1)
    command = [python, "-c", "import typing" + FIELDS[engine_type]]
    known = subprocess.check_output(command, env=variables, cwd=Path(external.__file__).parent, text=True).split()
    launch = EngineLaunch(folder="model", dtype="bfloat16", max_length=100, gpu_fraction=0.5, drafter="drafter")
    for method in ("ngram", "draft_model", "eagle", "eagle3"):
        given = engine_arguments(
            EngineSettings(type=engine_type, speculation=SpeculationSettings(method=method)), launch
        )
        drafting = given.get("speculative_config", {})
        assert {*given, *drafting, drafting.get("method") or given["speculative_algorithm"]} <= set(known)
