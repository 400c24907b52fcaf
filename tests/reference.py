"""Independent references: plain transformers, one sequence at a time, with the maths written out in float64."""

from dataclasses import replace

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pawl.components.records import OLD_LOGPROBS, REFERENCE_LOGPROBS, SAMPLER_LOGPROBS, VALUES, Grade, Sample
from tests.tiny import VOCAB_SIZE


def plain_distribution(logits, sampling):
    logits = logits.double() / (sampling.temperature or 1)
    rows = []
    for row in logits:
        kept = row.argsort(descending=True)[: sampling.top_k]
        if sampling.top_p < 1:
            probabilities = row[kept].softmax(0)
            kept = kept[probabilities.cumsum(0) - probabilities < sampling.top_p]
        rows.append(torch.full_like(row, -torch.inf).index_put((kept,), row[kept].log_softmax(0)))
    return torch.stack(rows)


def plain_logprobs(module, token_ids, loss_mask, sampling):
    ids = torch.as_tensor(np.asarray(token_ids), dtype=torch.int64, device=module.device)
    trained = np.flatnonzero(loss_mask)
    logits = module(input_ids=ids[None], use_cache=False).logits[0, trained - 1]
    return plain_distribution(logits, sampling).gather(1, ids[trained, None])[:, 0]


def uneven_samples(seed=0, groups=3, size=4):
    """Groups with a common opening, very unequal lengths, a repeated sample, a shared branch and masked gaps."""
    random = np.random.default_rng(seed)

    def tokens(count):
        return random.integers(3, VOCAB_SIZE, count)

    opening, samples = tokens(4), []
    for group in range(groups):
        prompt = np.concatenate([opening, tokens(random.integers(1, 12))])
        completions = [tokens(length) for length in random.choice([1, 2, 9, 40], size)]
        completions[1] = completions[0] if group == 0 else np.concatenate([completions[0], tokens(6)])
        for index, completion in enumerate(completions):
            mask = np.concatenate([np.zeros(len(prompt), bool), np.ones(len(completion), bool)])
            if len(completion) > 8:
                mask[-6:-3] = False
            samples.append(Sample(f"{group}-{index}", group, np.concatenate([prompt, completion]), mask))
    return samples


def graded_samples(seed=0, groups=3, size=4):
    """With all that the stages before `advantage` add. The column `now` stands for the model's output."""
    random, samples = np.random.default_rng(seed), []
    for index, sample in enumerate(uneven_samples(seed, groups, size)):
        names = ("now", OLD_LOGPROBS, SAMPLER_LOGPROBS, REFERENCE_LOGPROBS)
        columns = {name: random.normal(-2, 0.3, len(sample.token_ids)) for name in names}
        columns[VALUES] = random.normal(0, 0.3, len(sample.token_ids))
        parts = {"a": random.random(), "b": random.normal()}
        ending = "length" if index % 3 == 2 else "stop"
        samples.append(replace(sample, columns=columns, grade=Grade(sum(parts.values()), parts), finish_reason=ending))
    return samples


@torch.no_grad()
def plain_reply(folder, messages, module=None, tokens=12, **template_kwargs):
    """The greedy reply of transformers' own `generate`, from the folder's model or from `module`."""
    tokenizer, module = AutoTokenizer.from_pretrained(folder), module or AutoModelForCausalLM.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **template_kwargs)
    written = module.generate(**ids, max_new_tokens=tokens, do_sample=False)[0, ids["input_ids"].shape[1] :]
    return tokenizer.decode(written, skip_special_tokens=True)
