"""Attention over a KV cache whose first part is shared with the fault-free run.

Every sum runs in one fixed order, so a token's result is the same to the last bit whether it is
computed alone, in a batch, or in a parallel pass over a whole answer.
"""

import numpy as np

from npusim.base.jit import njit


class KvTensors:
    """One block's keys and values. Positions before `split` are read from `shared`."""

    def __init__(
        self, heads: int, head_size: int, length: int, split: int, shared: "KvTensors | None"
    ) -> None:
        self.split = split
        self.keys = np.empty((heads, head_size, length - split), np.float32)
        self.values = np.empty((heads, length - split, head_size), np.float32)
        self.shared_keys: np.ndarray = shared.keys if shared else self.keys
        self.shared_values: np.ndarray = shared.values if shared else self.values

    def keys_until(self, stop: int) -> np.ndarray:
        parts = self.shared_keys[..., : self.split], self.keys[..., : stop - self.split]
        return np.concatenate(parts, axis=2)

    def values_until(self, stop: int) -> np.ndarray:
        parts = self.shared_values[:, : self.split], self.values[:, : stop - self.split]
        return np.concatenate(parts, axis=1)

    def agrees_with(self, whole: "KvTensors", stop: int) -> bool:
        own, same = slice(stop - self.split), slice(self.split, stop)
        return np.array_equal(self.keys[..., own], whole.keys[..., same]) and (
            np.array_equal(self.values[:, own], whole.values[:, same])
        )


@njit(fastmath={"contract"}, inline="always")
def _add_rows(total: np.ndarray, weights: np.ndarray, rows: np.ndarray, width: int) -> None:
    """total[:width] += weights @ rows[:, :width], one row after another."""
    count = len(weights)
    for i in range(0, count - 3, 4):
        w0, w1, w2, w3 = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
        r0, r1, r2, r3 = rows[i], rows[i + 1], rows[i + 2], rows[i + 3]
        for j in range(width):
            total[j] = total[j] + w0 * r0[j] + w1 * r1[j] + w2 * r2[j] + w3 * r3[j]
    for i in range(count - count % 4, count):
        for j in range(width):
            total[j] = total[j] + weights[i] * rows[i, j]


@njit(fastmath={"contract"})
def add_scores(
    scores: np.ndarray,
    queries: np.ndarray,
    new_keys: np.ndarray,
    start: int,
    split: int,
    shared: np.ndarray,
    own: np.ndarray,
) -> None:
    """Stores the keys of the tokens from `start` on, and scores each against those up to it."""
    tokens, heads, size = queries.shape
    for head in range(len(own)):
        for i in range(size):
            for token in range(tokens):
                own[head, i, start - split + token] = new_keys[token, head, i]
    for head in range(heads):
        key_head = head * len(own) // heads
        for token in range(tokens):
            query, row = queries[token, head], scores[token, head]
            _add_rows(row, query, shared[key_head], split)
            _add_rows(row[split:], query, own[key_head], start + token + 1 - split)


@njit(fastmath={"contract"})
def add_context(
    context: np.ndarray,
    weights: np.ndarray,
    new_values: np.ndarray,
    start: int,
    split: int,
    shared: np.ndarray,
    own: np.ndarray,
) -> None:
    """Stores the values of the tokens from `start` on, and mixes those up to each by `weights`."""
    tokens, heads, size = context.shape
    for head in range(len(own)):
        for token in range(tokens):
            for i in range(size):
                own[head, start - split + token, i] = new_values[token, head, i]
    for head in range(heads):
        value_head = head * len(own) // heads
        for token in range(tokens):
            mixed, row = context[token, head], weights[token, head]
            _add_rows(mixed, row[:split], shared[value_head], size)
            _add_rows(mixed, row[split : start + token + 1], own[value_head], size)
