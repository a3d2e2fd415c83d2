"""What torch does to tensors without an operator, or behind an operator's schema."""

import pytest
import torch
import torch.nn.functional as F
from oracle import cached, compiled, leaf
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tracecomp import torch_internals
from tracecomp.ir.proxy import tensors_in
from tracecomp.ops.functional import argument_at
from tracecomp.tracer.knowledge.of_operators import written_places


@cached
def test_sobol_points(jit):
    engine = torch.quasirandom.SobolEngine(3, scramble=True, seed=1)
    fn = jit(lambda x: x + engine.fast_forward(1).draw(2))
    return [fn(torch.zeros(2, 3)) for _ in range(5)], engine.quasi


@compiled
def test_packed_sequences(jit):
    rnn = torch.nn.GRU(2, 3)
    fn = jit(lambda x, n: pad_packed_sequence(rnn(pack_padded_sequence(x, n, enforce_sorted=False))[0]))
    seen = []
    for lengths in ([2, 5, 3], [3, 5, 2], [4, 1, 5], [3, 4], [2, 2, 5, 1]):
        padded, found = fn(x := leaf(5, len(lengths), 2), torch.tensor(lengths))
        seen.append((padded, found, torch.autograd.grad(padded.sum(), x)))
    return seen


@cached
def test_ctc_loss_with_lengths_in_lists(jit):
    fn = jit(lambda scores, targets: F.ctc_loss(scores.log_softmax(2), targets, [8, 6], [3, 2]))
    return [fn(leaf(8, 2, 4), torch.randint(1, 4, (2, 3))) for _ in range(4)]


@compiled
def test_new_tells_a_shape_from_data(jit):
    fn = jit(lambda x: (x.new(x.size()).fill_(1.0), x.new(tuple(x.size()))))
    return [fn(torch.zeros(rows, 2)) for rows in (3, 4, 5)]


@cached
def test_an_argument_that_torch_does_not_show_to_modes(jit):
    fn = jit(lambda x, y, weight: F.l1_loss(x, y, weight=weight))
    return [fn(*torch.rand(3, 5)) for _ in range(3)]


@cached
def test_a_variable_cuts_the_graph(jit):
    fn = jit(lambda x: torch.autograd.Variable(x * 2, requires_grad=True).square().sum() + x.sum())
    return [torch.autograd.grad(fn(x), x) for x in (leaf(3), leaf(3))]


@compiled
def test_indices_from_evenly_spaced_numbers(jit):
    fn = jit(lambda x: ((torch.linspace(0, 7, 50) + x).long(), ((torch.arange(0, 9, 0.1) + x) * 10).long()))
    return fn(torch.zeros(()))


@cached
def test_one_hot_needs_no_guard_on_its_classes(jit):
    fn = jit(lambda labels: F.one_hot(labels, 5))
    return [fn(torch.randint(5, (3, 2)).t()) for _ in range(4)]


class NotesWrites(torch_internals.DispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = set()

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        written = [argument_at(args, kwargs or {}, place) for place in written_places(op, args)]
        self.storages.update(map(torch_internals.storage_id, tensors_in(written)))
        return op(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore")
def test_no_operator_changes_an_input_that_the_recorder_takes_for_read_only():
    from torch.testing._internal.common_methods_invocations import op_db

    changed = set()
    for op in op_db:
        if torch.float32 not in op.supported_dtypes("cpu") or op.name.startswith(("sparse", "jiterator")):
            continue
        for _, sample in zip(range(3), op.sample_inputs_func(op, "cpu", torch.float32, False)):
            given = tensors_in((sample.input, sample.args, sample.kwargs))
            given = [tensor for tensor in given if tensor.layout is torch.strided]
            before = [tensor.clone() for tensor in given]
            with NotesWrites() as writes:
                op.op(sample.input, *sample.args, **sample.kwargs)
            for tensor, old in zip(given, before):
                if tensor.shape == old.shape and not ((tensor == old) | (old != old)).all():
                    changed.add(op.name)
                    assert torch_internals.storage_id(tensor) in writes.storages, op.name
    assert "native_batch_norm" in changed
