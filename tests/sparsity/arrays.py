"""Random terms, and the dense arrays that they stand for."""

import numpy as np

from sparselap.sparsity.storage.patterns import Pattern
from sparselap.sparsity.storage.terms import DenseTerm, Term

COUNT = 24


def random_terms(rng, shape):
    def some_axes():
        return tuple(size if rng.random() < 0.6 else 1 for size in shape)

    for _ in range(rng.integers(1, 4)):
        scale = rng.standard_normal((1, *some_axes())) if rng.random() < 0.5 else None
        if rng.random() < 0.2:
            yield DenseTerm(rng.standard_normal((COUNT, *some_axes())), scale)
            continue
        width = rng.choice([1, 2, 3, 10])
        index = rng.random((COUNT, *some_axes())).argsort(0)[:width].astype(np.int32)
        data = rng.standard_normal((width, *some_axes()))
        if rng.random() < 0.5:
            unused = rng.random((rng.choice([1, width]), *some_axes())) < 0.3
            index, data = np.where(unused, COUNT, index), np.where(unused, 0, data)
        yield Term.of(Pattern(index, COUNT), data, scale)


def dense_of(terms, shape):
    total = np.zeros((COUNT, *shape))
    for term in terms:
        index = (
            term.pattern.index if term.pattern else np.arange(COUNT).reshape(-1, *[1] * len(shape))
        )
        for d in range(COUNT):
            total[d] += np.where(index == d, term.product(), 0).sum(0)
    return total
