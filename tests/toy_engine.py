"""The smallest engine that passes the contract: one file, which a newcomer can copy. It has no cache and no batches."""

from collections import Counter

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from pawl.components.engines.base import Engine, RequestState, require_whole_version
from pawl.components.engines.spec import EngineSpec
from pawl.components.kernels.distribution import draw


class ToyEngine(Engine):
    def __init__(self, recipe, context):
        self._module = AutoModelForCausalLM.from_pretrained(context.files.local_folder()).to(context.device)
        self._decode, self._running, self._loaded, self._version = context.decode, [], set(), 0

    @property
    def is_busy(self):
        return bool(self._running)

    def submit(self, requests):
        self._running += [RequestState(name, request) for name, request in requests.items()]

    @torch.no_grad()
    def step(self):
        for state in self._running:
            request, device = state.request, self._module.device
            ids = torch.tensor([[*request.prompt_ids, *state.token_ids]], device=device)
            uniform = torch.tensor(np.random.default_rng([request.seed, len(state.token_ids)]).random(1), device=device)
            token, logprob = draw(self._module(ids, use_cache=False).logits[:, -1].float(), request.sampling, uniform)
            state.extend(token.tolist(), logprob.tolist(), self._version, self._decode)
        finished = {state.name: state.completion() for state in self._running if state.finish_reason}
        self._running = [state for state in self._running if not state.finish_reason]
        return finished

    def take_counts(self):
        return Counter()

    def load_weights(self, bucket):
        self._module.load_state_dict(bucket, strict=False)
        self._loaded |= bucket.keys()

    def commit_weights(self, version):
        require_whole_version(version, dict(self._module.named_parameters()).keys() - self._loaded)
        self._loaded, self._version = set(), version


TOY = EngineSpec(name="toy", build=ToyEngine)
