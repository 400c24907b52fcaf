"""What every engine must do with images. A suite gives it the fixtures `subject` and `viewer`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pawl.components.engines.base import Request
from pawl.components.errors import PawlError
from tests.engine_contract import changed, drain, install
from tests.tiny_vlm import IMAGE_ID, noise, plain_logprobs, user


def image_requests(viewer, samples=2):
    return [
        Request(ids, 10 * place + index, 3 + (place + 3 * index) % 5, media=media)
        for index in range(samples)
        for place, (ids, media) in enumerate(viewer.prompts())
    ]


@torch.no_grad()
def expected(module, viewer, request, completion):
    ids = [*request.prompt_ids, *completion.token_ids]
    return plain_logprobs(module, viewer.image_inputs.store, ids, request.media)[len(request.prompt_ids) - 1 :].numpy()


def assert_exact(subject, viewer, asked, completions):
    for request, completion in zip(asked, completions, strict=True):
        wanted = expected(subject.module, viewer, request, completion)
        np.testing.assert_allclose(completion.logprobs, wanted, atol=subject.tolerance)


class ImageContract:
    def test_logprobs_match_plain_transformers_where_equal_ids_have_other_images(self, subject, viewer):
        asked = image_requests(viewer)
        assert asked[0].prompt_ids == asked[1].prompt_ids
        assert_exact(subject, viewer, asked, subject.engine.generate(asked))
        assert_exact(subject, viewer, asked[2::-1], [subject.engine.generate([x])[0] for x in asked[2::-1]])

    def test_later_turns_may_bring_images(self, subject, viewer):
        ids, media = viewer.prompts()[0]
        asked = [Request(ids, seed, 4, may_continue=True, media=media) for seed in range(3)]
        for turn in range(3):
            completions = subject.engine.generate(asked)
            assert_exact(subject, viewer, asked, completions)
            for index, (request, completion) in enumerate(zip(asked, completions, strict=True)):
                shown = noise(10 * turn + index, 16, 16 * (1 + index % 2)) if index + turn != 2 else "none"
                more, images = viewer.prompt(user("now", shown))
                ids = (*request.prompt_ids, *completion.token_ids.tolist(), *more[1:])
                asked[index] = replace(request, prompt_ids=ids, media=request.media + images, cache=completion.cache)

    def test_a_cache_is_not_used_for_another_image(self, subject, viewer):
        (ids, first), (_, second) = viewer.prompts()[:2]
        (before,) = subject.engine.generate([Request(ids, 0, 3, may_continue=True, media=first)])
        asked = [Request((*ids, *before.token_ids.tolist(), 7), 1, 3, cache=before.cache, media=second)]
        assert_exact(subject, viewer, asked, subject.engine.generate(asked))

    def test_a_sampled_placeholder_ends_the_turn_and_is_then_read_as_text(self, subject, viewer):
        (ids, media), (more, images) = viewer.prompts()[0], viewer.prompt(user(noise(9)))
        asked = [Request(ids, seed, 24, media=media) for seed in range(12)]
        eager = [x for x in subject.engine.generate(asked) if IMAGE_ID in x.token_ids]
        assert eager
        assert all(x.finish_reason == "stop" and IMAGE_ID not in x.token_ids[:-1] for x in eager)
        asked = [Request((*ids, *eager[0].token_ids.tolist(), *more[1:]), 0, 4, media=media + images)]
        assert_exact(subject, viewer, asked, subject.engine.generate(asked))

    def test_new_weights_in_mid_generation_see_the_images_anew(self, subject, viewer):
        engine, other = subject.engine, changed(subject.module, 1)
        asked = [replace(request, max_new_tokens=40) for request in image_requests(viewer, samples=1)]
        engine.submit(dict(enumerate(asked)))
        finished = engine.step()
        version = install(engine, other)
        finished |= drain(engine)
        install(engine, subject.module)
        assert any(len(set(x.weight_versions)) == 2 for x in finished.values())
        for index, request in enumerate(asked):
            new, old = (expected(module, viewer, request, finished[index]) for module in (other, subject.module))
            wanted = np.where(finished[index].weight_versions == version, new, old)
            np.testing.assert_allclose(finished[index].logprobs, wanted, atol=subject.tolerance)

    def test_a_request_whose_ids_lack_its_image_is_refused(self, subject, viewer):
        with pytest.raises(PawlError, match="tokens of its image"):
            subject.engine.submit({0: Request((1, 7, 8), 0, 2, media=viewer.prompts()[0][1])})
        assert not subject.engine.is_busy
