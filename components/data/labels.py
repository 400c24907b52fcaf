"""The balance of desirable and undesirable answers in a dataset of labelled rows."""

import numpy as np

from pawl.components.data.dataset import Dataset

_MOST_ROWS = 20_000


def desirable_share(dataset: Dataset) -> float:
    """Return the fraction of the drawn answers that are desirable. A large dataset is judged by a sample."""
    desirable, answers, shares = 0.0, 0.0, dataset.shares()
    for part in (part for part in dataset.parts if len(part.usable)):
        rows = np.sort(np.random.default_rng(0).choice(part.usable, min(len(part.usable), _MOST_ROWS), replace=False))
        labels = [label for index in rows.tolist() for label in part.encoder.labels(part.table[index])]
        desirable += shares[part.source] * sum(labels) / len(rows)
        answers += shares[part.source] * len(labels) / len(rows)
    return desirable / answers
