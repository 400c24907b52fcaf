"""Profiles the operations of a GRPO step: `python -m benchmarks.operations gsm8k/train.jsonl`.

It profiles the components in a plain loop, on the CPU. The profiler's own cost falls under "Python".
"""

import argparse
import re
from collections import Counter

import torch

from benchmarks.plain_loop import pretrained_loop
from benchmarks.workload import MODEL, Workload

_KINDS = {  # The first that matches.
    "Linear layers": "mkldnn::_linear|::(add)?mm_?$",
    "Products in attention": "_attention|::(badd)?bmm_?$",
    "Softmax, in attention and over the vocabulary": "softmax|::exp_?$|::cumsum$|::amax$",
    "Copies, fills and packing weights": "::copy_$|::fill_$|::zero_$|::cat$|::index_select$|_reorder_",
    "Norms, activations, rotary embedding, sums of gradients and the optimiser": "aten::",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--shots", type=int, default=0, help="worked examples before each question")
    arguments = parser.parse_args()
    loop, (*warming, last) = pretrained_loop(Workload(arguments.model, arguments.data, arguments.shots, steps=1))
    for prompt_ids in warming:
        loop.step(prompt_ids)
    with torch.profiler.profile() as profile:
        whole = loop.step(last).seconds
    microseconds = Counter[str]()
    for event in profile.key_averages():
        if kind := next((kind for kind, pattern in _KINDS.items() if re.search(pattern, event.key)), None):
            microseconds[kind] += event.self_cpu_time_total
    seconds = {kind: microseconds[kind] / 1e6 for kind in _KINDS}
    print("| Work | Seconds | Share |\n|---|---|---|")
    for kind, own in (seconds | {"Python": whole - sum(seconds.values())}).items():
        print(f"| {kind} | {own:.1f} | {own / whole:.0%} |")


if __name__ == "__main__":
    main()
