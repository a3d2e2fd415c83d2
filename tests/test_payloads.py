"""What an argument carries along is guarded only if a line that names it runs."""

import collections
import re
import sys

import torch
from oracle import assert_same, jit

import tracecomp


class Batch(collections.UserDict):
    def __init__(self, notes):
        super().__init__(x=torch.randn(3))
        self.notes = notes

    def __getitem__(self, key):
        if isinstance(key, str):
            return self.data[key]
        return self.notes[key]

    def lengths(self, wanted):
        yield 1
        if wanted:
            yield len(self.notes)


def traces(fn, payloads):
    fast, tracer = jit(fn), sys.gettrace()
    for batch in map(Batch, payloads):
        assert_same(fast(batch), fn(batch))
    assert sys.gettrace() is tracer
    return tracecomp.stats(fast).cache_misses


def test_a_list_in_a_branch_that_never_runs_costs_no_trace():
    matches = [[re.match("a", "a") for _ in range(count)] for count in range(1, 5)]
    assert traces(lambda batch: batch["x"] * sum(batch.lengths(False)), matches) == 1


def test_it_is_guarded_once_the_branch_runs():
    texts = [["a"], ["bb"], ["a", "b"], ["bb"]]
    assert traces(lambda batch: batch["x"] * len(batch[0]), texts) == 3
    assert traces(lambda batch: batch["x"] * sum(batch.lengths(True)), texts) == 3
    assert traces(lambda batch: batch["x"] * len(getattr(batch, "notes", ())), texts) == 3
