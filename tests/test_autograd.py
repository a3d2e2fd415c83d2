"""The graph that a jitted call leaves behaves as eager mode's does."""

import functools

import pytest
import torch
import torch.nn.functional as F
from oracle import attempt, cached, compare, compiled, faithful, grads, leaf, snap
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint, checkpoint_sequential


def with_gradients(fn, *shapes, calls=2):
    seen = []
    for _ in range(calls):
        args = [leaf(*shape) for shape in shapes]
        out = fn(*args)
        out.sin().sum().backward()
        seen.append(snap((out, [arg.grad for arg in args])))
    return seen


def attention(x, w):
    q = (x @ w).view(1, 1, 3, 4)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, q.sin(), q * 2, is_causal=True)


SMOOTH = {
    "layer_norm": lambda x, w: F.layer_norm(x, (4,), w[0], w[1]),
    "rms_norm": lambda x, w: F.rms_norm(x, (4,), w[0]),
    "batch_norm": lambda x, w: F.batch_norm(x, None, None, w[0], w[1], training=True),
    "group_norm": lambda x, w: F.group_norm(x, 1, w[0], w[1]),
    "softmax": lambda x, w: (x @ w).softmax(-1),
    "cross_entropy": lambda x, w: F.cross_entropy(x @ w, torch.tensor([0, 3, 1])),
    "attention": attention,
    "activations": lambda x, w: F.gelu(x) * F.silu(x @ w).tanh().sigmoid(),
    "relu and dropout": lambda x, w: F.dropout((x @ w).relu(), 0.3) * x,
    "statistics": lambda x, w: x.std(1) * x.logsumexp(1) * (x @ w).norm(dim=1) * x.amax(1),
    "convolution": lambda x, w: F.max_pool1d(F.conv1d(x[None], w[:3, :, None].transpose(0, 1)).tanh(), 2),
    "indexing": lambda x, w: F.embedding(torch.tensor([1, 1, 2]), w).exp() * x[[0, 0, 2]].cumsum(1),
    "opaque": lambda x, w: torch.linalg.solve(w @ w.T + torch.eye(4), x.T.sin()),
    "linear in x": lambda x, w: x * 2 + w[:3],
}


def standardized(x, dim):
    return (x - x.mean(dim, keepdim=True)) / (x.var(dim, correction=0, keepdim=True) + 1e-5).sqrt()


# Torch's own third derivatives of these two take the saved statistics for constants.
SPELLED_OUT = {
    "layer_norm": lambda x, w: standardized(x, 1) * w[0] + w[1],
    "batch_norm": lambda x, w: standardized(x, 0) * w[0] + w[1],
}


@pytest.mark.parametrize("name", SMOOTH)
def test_second_and_third_derivatives(name):
    def scenario(jit):
        fn = jit(SMOOTH[name])
        fn = SPELLED_OUT.get(name, fn) if fn is SMOOTH[name] else fn
        args = leaf(3, 4, dtype=torch.float64), leaf(4, 4, dtype=torch.float64)
        value, seen = fn(*args), []
        for _ in range(3):
            slopes = torch.autograd.grad(value.sin().sum(), args, create_graph=True)
            value = slopes[0].cos().mean() + slopes[1].sin().mean()
            seen.append(slopes)
        return seen

    compare(scenario)


@compiled
def test_a_constant_slope_has_no_graph(jit):
    fn, x, w = jit(lambda x, w: (x * 2).sum() + w.exp().sum()), leaf(3), leaf(3)
    slopes = torch.autograd.grad(fn(x, w), (x, w), create_graph=True)
    return slopes, torch.autograd.grad(slopes[1].sum(), (x, w), allow_unused=True)


@compiled
def test_functional_hessians_and_batched_cotangents(jit):
    weight = torch.randn(3, 3)
    fn, x = jit(lambda t: F.layer_norm(t @ weight, (3,)).softmax(0).view(3, 1).flatten()[:2]), leaf(3)
    return (
        torch.autograd.grad(fn(x), x, torch.eye(2), is_grads_batched=True),
        torch.autograd.functional.jacobian(fn, x, vectorize=True),
        torch.autograd.functional.hessian(lambda t: fn(t)[0], x, vectorize=True),
        torch.autograd.functional.jvp(fn, x, torch.ones(3)),
    )


@cached
def test_cotangents_in_any_layout(jit):
    fn, seen = jit(lambda x: (x.sin().view(2, 6) * 2).view(3, 4)), []
    cotangents = [torch.randn(4, 3).T, torch.randn(()).expand(3, 4)]
    cotangents += [torch.randn(3, 4, dtype=torch.cfloat).conj().imag]
    cotangents += [torch.randn(3, 4 * step)[:, ::step] for step in range(1, 20)]
    for cotangent in cotangents:
        x = leaf(3, 4)
        fn(x).backward(cotangent)
        seen.append(x.grad)
    return seen


@cached
def test_gradients_share_no_memory(jit):
    fn, seen = jit(lambda a, b, c: (a + b) * 2 + c), []
    for _ in range(2):
        leaves, cotangent = [leaf(3) for _ in range(3)], torch.randn(3)
        fn(*leaves).backward(cotangent)
        for place, tensor in enumerate(leaves):
            tensor.grad.add_(place)
        seen.append(([tensor.grad for tensor in leaves], cotangent))
    return seen


@cached
def test_sparse_and_complex_gradients(jit):
    table, seen = nn.Embedding(5, 2, sparse=True), []
    lookup, spectrum = jit(lambda i: table(i).sin()), jit(lambda x: (torch.fft.rfft(x).conj() * 2j).abs())
    for _ in range(2):
        lookup(torch.randint(5, (3,))).sum().backward()
        seen.append((table.weight.grad.is_sparse, table.weight.grad.to_dense()))
    return seen, with_gradients(spectrum, (6,))


@cached
def test_backward_for_some_inputs_and_outputs(jit):
    @jit
    def heads(x, a, b):
        trunk = x.tanh()
        return (trunk * a).sum(), (trunk * b).exp().sum(), trunk

    seen = []
    for _ in range(2):
        x, a, b = leaf(3), leaf(3), leaf(3)
        first, second, trunk = heads(x, a, b)
        first.backward(inputs=[a], retain_graph=True)
        seen.append(torch.autograd.grad(second, (trunk, a), allow_unused=True, retain_graph=True))
        first.backward()
        seen.append((attempt(second.backward, inputs=[b]), x.grad, a.grad, b.grad))
    return seen


@cached
def test_hooks_on_inputs_run_once_with_the_whole_gradient(jit):
    fn, seen = jit(lambda x, w: (x * w).sin().sum() + x.sum()), []
    for _ in range(2):
        x, w = leaf(3) * 2, leaf(3)
        x.register_hook(lambda grad: seen.append(grad.clone()))
        w.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        x.retain_grad()
        fn(x, w).backward()
        seen.sort(key=lambda tensor: tensor.sum().item())
    return seen


@cached
def test_hooks_on_intermediates(jit):
    log, seen = [], []

    @jit
    def forward(x, w):
        hidden = (x * w).tanh()
        early = hidden.sum()
        hidden.register_hook(lambda grad: log.append(grad.clone()))
        hidden.register_hook(lambda grad: grad.clamp(-0.5, 0.5))
        return hidden.exp().sum() + early, hidden

    for _ in range(3):
        x, w = leaf(3), leaf(3)
        loss, hidden = forward(x, w)
        (loss + hidden.sum()).backward()
        seen.append((x.grad, w.grad))
    return seen, log


@compiled
def test_hooks_that_close_over_the_call(jit):
    @jit
    def forward(x, store, scale):
        hidden, mask = x.sin(), x > 0
        hidden.register_hook(lambda grad: grad * mask * scale)
        hidden.register_hook(lambda grad, name="slope": store.update({name: grad}))
        return hidden.square().sum()

    seen = []
    for scale in (2, 2, 3):
        x, store = leaf(4), {}
        forward(x, store, scale).backward()
        seen.append((x.grad, store))
    return seen


@cached
def test_a_hook_before_an_inplace_activation(jit):
    net, log = nn.Linear(3, 3), []

    def forward(x):
        hidden = net(x)
        hidden.register_hook(lambda grad: log.append(grad))
        return hidden.relu_()

    return with_gradients(jit(forward), (4, 3)), log


@compiled
def test_hooks_in_odd_places(jit):
    def on_input(x):
        x.register_hook(lambda grad: grad * 2)
        return x.sin()

    def removed(x):
        y = x.sin()
        y.register_hook(lambda grad: grad * 2).remove()
        return y * 2

    def then_written(x):
        y = x * 2
        y.register_hook(lambda grad: grad.flip(0))
        return y.mul_(torch.arange(3))

    def on_view(x):
        y = x * 2
        part = y[1:]
        part.register_hook(lambda grad: grad * 5)
        return y[1:] * part

    def on_twin(x):
        first, second = x.sin(), x.sin()
        first.register_hook(lambda grad: grad * 5)
        return first + second * 2

    def late_binding(x):
        for scale in (2, 3):
            x = x.sin()
            x.register_hook(lambda grad: grad * scale)
        return x

    def after_returning_a_copy(x):
        y = x.sin()
        y.register_hook(lambda grad: grad + 1)
        return y.clone() + y.detach()

    programs = on_input, removed, then_written, on_view, on_twin, late_binding, after_returning_a_copy
    return [with_gradients(jit(program), (3,)) for program in programs]


@cached
def test_retain_grad_inside(jit):
    @jit
    def forward(x):
        hidden = x.sin()
        hidden.retain_grad()
        return hidden.square().sum(), hidden

    seen = []
    for _ in range(2):
        loss, hidden = forward(leaf(3))
        loss.backward()
        seen.append(hidden.grad)
    return seen


@cached
def test_backward_hooks_on_inner_modules(jit):
    net, log = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2)), []
    net[1].register_full_backward_hook(lambda module, gin, gout: log.append(snap((gin, gout))))
    net[2].register_full_backward_hook(lambda module, gin, gout: (gin[0] * 3,))
    net[0].register_full_backward_pre_hook(lambda module, gout: (gout[0].flip(0),))
    return with_gradients(jit(net), (2, 3), calls=3), grads(net), log


class Scale(Function):
    @staticmethod
    def forward(x, w, power):
        return x * w**power, (x > 0).float()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, grad, _):
        x, w = ctx.saved_tensors
        return grad * w * (1 + ctx.needs_input_grad[1]), grad * x if ctx.needs_input_grad[1] else None, None


class DoubleInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return grad * 7


class Identity(Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Noisy(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.noise = torch.rand_like(x)
        return x + ctx.noise

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.noise + torch.rand_like(grad)


class Solver(Function):
    @staticmethod
    def forward(ctx, x):
        while x.abs().max() > 0.1:
            x = x / 2
        with torch.enable_grad():
            ctx.inner = x.detach().requires_grad_()
            ctx.outer = ctx.inner.sin()
        return ctx.outer.detach()

    @staticmethod
    def backward(ctx, grad):
        return torch.autograd.grad(ctx.outer, ctx.inner, grad)


class Twice(Function):
    @staticmethod
    def forward(ctx, x):
        y = Identity.apply(x) * 2
        return y, y

    @staticmethod
    def backward(ctx, first, second):
        return first + 10 * second


def dirty_view(x, w):
    y = x * w
    DoubleInPlace.apply(y[1:])
    return y


def frozen_region(x, w):
    with torch.no_grad():
        frozen = Scale.apply(x, w, 2)[0]
    return frozen * x


FUNCTIONS = {
    "new style": lambda x, w: torch.mul(*Scale.apply(x.sin(), w, 2)),
    "needs_input_grad": lambda x, w: Scale.apply(x, w.detach(), 1)[0] + w,
    "same argument twice": lambda x, w: Scale.apply(x, x, 1)[0] * w,
    "mark_dirty": lambda x, w: DoubleInPlace.apply(x * w) + x,
    "mark_dirty on a view": dirty_view,
    "returns its input": lambda x, w: Identity.apply(x) * w + x,
    "random": lambda x, w: torch.rand(3) * Noisy.apply(x) + torch.rand(3) * w,
    "branches and inner autograd": lambda x, w: Solver.apply(x * w),
    "one tensor returned twice": lambda x, w: Twice.apply(x)[1] * w,
    "under no_grad": frozen_region,
    "unused": lambda x, w: (Noisy.apply(x), w * torch.rand(3))[1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    (stats,) = compare(lambda jit: with_gradients(jit(FUNCTIONS[name]), (3,), (3,)))
    assert stats.cache_hits == 1


@cached
def test_a_function_with_an_apply_of_its_own(jit):
    class Doubled(Identity):
        @classmethod
        def apply(cls, x):
            return super().apply(x * 2)

    return with_gradients(jit(lambda x: Doubled.apply(x).sin()), (3,))


@pytest.mark.parametrize("store", [lambda apply: apply, functools.partial])
def test_a_stored_apply_keeps_its_backward(store):
    before, reverse = vars(Function)["apply"], store(Identity.apply)
    (stats,) = compare(lambda jit: with_gradients(jit(lambda x: reverse(x).sin()), (3,)), fallback="warn")
    assert vars(Function)["apply"] is before
    assert bool(stats.cache_hits) == isinstance(before, classmethod)  # It is C from torch 2.14.


@cached
def test_a_function_marks_an_input_dirty(jit):
    fn, seen = jit(lambda t: DoubleInPlace.apply(t)), []
    for _ in range(2):
        x = leaf(3)
        y = x + 1
        same = fn(y) is y
        y.square().sum().backward()
        seen.append((same, y, x.grad))
    return seen


@compiled
def test_a_function_reads_state_in_forward_and_backward(jit):
    class Gain(Function):
        forward_gain = backward_gain = 1

        @staticmethod
        def forward(ctx, x, options):
            ctx.options = options
            return x * Gain.forward_gain

        @staticmethod
        def backward(ctx, grad):
            return grad * Gain.backward_gain * ctx.options["k"], None

    fn, seen = jit(lambda x, options: Gain.apply(x, options).sum()), []
    for step in range(1, 4):
        x, options = leaf(2), {"k": 1}
        loss = fn(x, options)
        Gain.forward_gain = Gain.backward_gain = options["k"] = step
        loss.backward()
        seen.append((loss, x.grad))
    return seen


@faithful(eager_calls=6)
def test_a_function_defined_inside_or_given_a_list(jit):
    class Collect(Function):
        @staticmethod
        def forward(ctx, x, box):
            ctx.box = box
            box.append(1)
            return x * len(box)

        @staticmethod
        def backward(ctx, grad):
            return grad * len(ctx.box), None

    def defines(x):
        mask = x > 0

        class Masked(Identity):
            @staticmethod
            def backward(ctx, grad):
                return grad * mask

        return Masked.apply(x)

    return [with_gradients(jit(fn), (5,), calls=3) for fn in (defines, lambda x: Collect.apply(x, []))]


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_with_dropout(reentrant, inside):
    def scenario(jit):
        net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh(), nn.Linear(4, 4), nn.Dropout(0.3))
        block = net if inside else jit(net)

        def forward(x):
            x = checkpoint(block, F.dropout(x, 0.2), use_reentrant=reentrant)
            return checkpoint(lambda t: block(t) * torch.rand(4), x, use_reentrant=reentrant)

        return with_gradients(jit(forward) if inside else forward, (3, 4)), grads(net), torch.rand(1)

    compare(scenario)


@cached
def test_nested_and_sequential_checkpoints(jit):
    net = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(3, 3), nn.Dropout(0.2), nn.GELU())))

    def outer(x, scale):
        return {"y": checkpoint_sequential(net, 3, x, use_reentrant=False) * scale, "n": 1}

    fn = jit(lambda x: checkpoint(outer, x, scale=x.sum(), use_reentrant=False)["y"])
    return with_gradients(fn, (2, 3)), grads(net)


@faithful(eager_calls=4)
def test_a_checkpoint_repeats_its_effects(jit):
    norm, calls = nn.BatchNorm1d(3), []

    def noted(t):
        calls.append(1)
        return t.sin()

    fns = [jit(lambda x, block=block: checkpoint(block, x, use_reentrant=False)) for block in (norm, noted)]
    return [with_gradients(fn, (4, 3)) for fn in fns], dict(norm.state_dict()), calls


@cached
def test_grad_mode_regions(jit):
    @jit
    def forward(x, w):
        with torch.no_grad():
            scale = x.norm()
            with torch.enable_grad():
                inner = w.exp()
            view = inner[:2]
        with torch.inference_mode():
            shift = (x * 2).sum()
        return x / scale * inner + view.sum() + shift

    return with_gradients(forward, (3,), (3,))


@cached
def test_an_autocast_region(jit):
    net = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))

    @jit
    def forward(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            y = net(net(x))
        return y

    seen = with_gradients(forward, (2, 4))
    return [out for out, _ in seen], [grad.bfloat16() for grad in grads(net)]


@compiled
def test_inner_gradients(jit):
    net, seen = nn.Sequential(nn.Linear(3, 4), nn.Softplus(), nn.Linear(4, 1)), []

    @jit
    def penalty(real, fake):
        mixed = torch.lerp(real, fake, torch.rand(2, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(net(mixed).sum(), mixed, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    @jit
    def adapt(x):
        weights = dict(net.named_parameters())
        slopes = torch.autograd.grad(net(x).square().sum(), list(weights.values()), create_graph=True)
        fast = {name: w - 0.1 * slope for (name, w), slope in zip(weights.items(), slopes)}
        return torch.func.functional_call(net, fast, x).sum()

    @jit
    def attack(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return x + torch.autograd.grad(net(x).sum(), x)[0].sign()

    for _ in range(2):
        (penalty(torch.randn(2, 3), torch.randn(2, 3)) + adapt(torch.randn(2, 3))).backward()
        with torch.no_grad():
            seen.append((grads(net), attack(torch.randn(3))))
    return seen


@compiled
def test_a_whole_training_step(jit):
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)

    @jit
    def step(x):
        optimizer.zero_grad()
        loss = net(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return [snap((step(torch.randn(5, 3)), grads(net), list(net.parameters()))) for _ in range(4)]


@faithful(eager_calls=3)
def test_an_inner_backward_reaches_the_callers_graph(jit):
    fn, seen = jit(lambda x: x.sin().sum().backward()), []
    by_function = jit(lambda x: torch.autograd.backward(x.exp().sum()))
    for hooked in (False, False, True):
        source, direct = leaf(3), leaf(3)
        if hooked:
            direct.register_post_accumulate_grad_hook(lambda p: seen.append("hook"))
        fn(source * 2), fn(direct), fn(direct), by_function(direct)
        seen.append((source.grad, direct.grad))
    return seen


@faithful(eager_calls=1)
def test_forward_mode_and_anomaly_mode(jit):
    fn = jit(lambda x: (x * x).sqrt().sum())
    fn(leaf(2))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(torch.randn(2), torch.ones(2))
        tangent = torch.autograd.forward_ad.unpack_dual(fn(dual)).tangent
    with torch.autograd.set_detect_anomaly(True):
        return tangent, attempt(fn(torch.zeros(2, requires_grad=True)).backward)


@compiled
def test_optimizing_a_leaf_made_inside(jit):
    net = nn.Linear(3, 1)

    @jit
    def attack(x):
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(2):
            net(x + delta).sin().sum().backward()
            delta.data = (delta.data + 0.1 * delta.grad.sign()).clamp(-0.15, 0.15)
            delta.grad.zero_()
        return x + delta.detach()

    @jit
    def descend(x):
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(2):
            (slope,) = torch.autograd.grad((x + delta).sin().sum(), delta)
            with torch.no_grad():
                delta -= slope
        return delta.detach()

    return [fn(torch.randn(3)) for fn in (attack, descend) for _ in range(3)], grads(net)


@faithful(eager_calls=1)
def test_a_leaf_made_inside_stays_a_leaf(jit):
    def make(x, changed):
        made = torch.zeros_like(x, requires_grad=True)
        if changed:
            made.data.add_(x)
        return (made + x).sin().sum(), made

    fn, seen = jit(make), []
    for changed in (False, True, False):
        loss, made = fn(torch.randn(3), changed)
        loss.backward()
        seen.append((made.is_leaf, made.grad))
    return seen
