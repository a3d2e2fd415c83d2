"""Messages and draws happen once for each call, in order, with that call's values, on a few traces."""

import contextlib
import functools
import io
import itertools
import logging
import random
import sys
import types
import warnings

import numpy as np
import pytest
import torch
from oracle import attempt, compare, compiled, faithful, jit, leaf
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracecomp


def output_of(fn, calls):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        return [fn(*args) for args in calls], out.getvalue(), err.getvalue()


def logger_with_lines(level=logging.INFO):
    logger, lines, handler = logging.Logger("replay", level), [], logging.Handler()
    logger.manager = logging.Manager(logger)
    handler.emit = lambda r: lines.append((r.getMessage(), r.levelno, r.lineno, getattr(r, "step", None)))
    logger.addHandler(handler)
    return logger, lines


def say(*parts):
    print("note:", *parts)


def describe(x):
    return f"mean {x.mean():.2f}"


def by_name(x, n):
    line = f"step {n:4d}"
    line += f" of {x.shape[0]}"
    print(line)


def before_a_write(x, n):
    y, seen = x.detach() * 2, [n]
    print(y, seen)
    y.add_(1)
    seen.append(0)
    print(y, seen)


class Report:
    def __init__(self, value):
        self.value = value

    def __str__(self):
        return f"<report {self.value:.3f}>"


PRINTS = {
    "numbers": lambda x, n: print("step", n, n / 3, x.sum().item() > 99, sep="|", end=";\n", flush=True),
    "f-string": lambda x, n: print(f"{n:03d}: {x.mean().item():8.3f} {x.max():.1e} {n!r}" + "!"),
    "format": lambda x, n: print("{:.2f} at {}".format(x.min(), n), str(n)),  # noqa: UP032
    "shapes": lambda x, n: print(x.shape, f"{x.shape}", {"size": tuple(x.shape)}),
    "tensors": lambda x, n: print(x, x * 2, [x.detach()[0]], nn.functional.relu(x).sum()),
    "conditional": lambda x, n: print(f"{n}" if x.ndim else "none", "wide" if x.ndim > 1 else "narrow"),
    "stderr": lambda x, n: print(n, file=sys.stderr),
    "wrapper": lambda x, n: say(f"{n}", describe(x)),
    "object": lambda x, n: print(Report(x.sum().item())),
    "partial": functools.partial(lambda show, x, n: show(n), functools.partial(print, "at")),
    "variable": by_name,
    "before a write": before_a_write,
}


@pytest.mark.parametrize("name", PRINTS)
def test_print_settles(name):
    def scenario(jit):
        show = PRINTS[name]
        fn = jit(lambda x, n: (show(x, n), x.sin())[1])
        return output_of(fn, [(leaf(2 + n, 2), n + 2) for n in range(6)])

    (stats,) = compare(scenario)
    assert stats.cache_misses <= 2


OTHER_USES = {
    "length": lambda x, n: x * len(f"{n}"),
    "parsed": lambda x, n: x * float(f"{n / 3:.1f}"),
    "key": lambda x, n: x * {"k9": 1, "k10": 2, "k11": 3}[f"k{n}"],
    "returned": lambda x, n: (x + 1, f"step {n}"),
    "padded": lambda x, n: print(f"{n!s:>6}", str(n).ljust(5), "%5s|%.1f" % (n, n / 2)),  # noqa: UP031
    "shown and used": lambda x, n: (print(text := f"{n}"), x * int(text)),
    "wrapper that reads": lambda x, n: (lambda text: print(text.zfill(4)))(f"{n}"),
}


@pytest.mark.parametrize("name", OTHER_USES)
def test_text_that_is_more_than_shown_is_real(name):
    compare(lambda jit: output_of(jit(OTHER_USES[name]), [(torch.ones(2), n) for n in (9, 10, 11, 9)]))


@compiled
def test_a_message_is_given_once_when_a_guard_after_it_fails(jit):
    @jit
    def step(x):
        print("before", random.random())
        y = x * 2 if x.sum() > 0 else x - 1
        print("after", y)
        return y

    random.seed(0)
    return output_of(step, [(torch.full((2,), sign),) for sign in (1.0, -1.0, 2.0, -2.0)]), random.random()


@faithful(eager_calls=2)
def test_messages_where_the_code_runs_again_or_raises(jit):
    def block(x):
        print("block")
        return x.sin()

    def pick(x, index):
        print("picking")
        return x[index]

    again, raising = jit(lambda x: checkpoint(block, x, use_reentrant=False)), jit(pick)
    indices = [(torch.ones(2), torch.tensor([index])) for index in (0, 1, 5)]
    return (
        output_of(lambda x: again(x).sum().backward(), [(leaf(2),), (leaf(2),)]),
        output_of(functools.partial(attempt, raising), indices),
    )


def test_logging_follows_the_level_and_each_calls_values():
    def scenario(jit):
        logger, lines = logger_with_lines()
        config = types.SimpleNamespace(name="a")

        @jit
        def step(x, n):
            logger.debug(f"hidden {x.sum()}")
            logger.info("step %d: %.3f %s", n, x.mean(), [x.shape], extra={"step": n})
            logger.warning("%(n)s", {"n": n})
            logger.error("with %s", config)
            return x * 2

        for n in range(8):
            step(torch.randn(3), n + 2)
            logger.setLevel(logging.DEBUG if n > 3 else logging.INFO)
        config.name = "b"
        return step(torch.ones(3), 0), lines

    (stats,) = compare(scenario)
    assert stats.cache_misses <= 5


@compiled
def test_a_message_from_a_cached_function_is_given_once(jit):
    logger, lines = logger_with_lines()
    warn_once = functools.cache(lambda text: logger.warning(text))
    fn = jit(lambda x: (warn_once("careful"), x + 1)[1])
    return [fn(torch.ones(2)) for _ in range(3)], lines


@pytest.mark.parametrize("action", ["always", "default", "ignore"])
def test_warnings_keep_their_place_and_obey_filters(action):
    def scenario(jit):
        def helper(n):
            warnings.warn(f"step {n}", DeprecationWarning, stacklevel=2)

        @jit
        def step(x, n):
            helper(n // 2)
            warnings.warn(RuntimeWarning("to the caller"), stacklevel=2)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.warn("never", stacklevel=1)
            return x + 1

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(action)
            for n in range(4, 9):
                step(torch.ones(2), n)
            warnings.simplefilter("error")
            raised = attempt(step, torch.ones(2), 9)
        found = [(str(w.message), w.category.__name__, w.filename, w.lineno) for w in caught]
        return list(dict.fromkeys(found)) if action == "default" else found, raised

    compare(scenario)


def generators():
    random.seed(0)
    np.random.seed(0)
    holder = types.SimpleNamespace(own=random.Random(1), new=np.random.default_rng(2), module=np.random)
    return holder, lambda: (random.random(), holder.own.random(), holder.new.random(), np.random.rand())


DRAWS = {
    "random": lambda holder, x: x * random.random() + random.gauss(0, 1),
    "bounds from a size": lambda holder, x: x * random.randint(0, x.shape[0] * 9) + random.uniform(0, 2),
    "own": lambda holder, x: x * holder.own.betavariate(2, 2),
    "choice": lambda holder, x: random.choice([torch.sin, torch.cos])(x),
    "branch": lambda holder, x: x.sin() if holder.new.random() < 0.5 else x * holder.new.normal(scale=2.0),
    "numpy": lambda holder, x: x * np.random.beta(2.0, 2.0) + holder.module.randint(2, 99),
    "from C": lambda holder, x: x * sum(itertools.starmap(random.random, [(), ()])),
    "unused": lambda holder, x: (random.random(), x + torch.rand(2))[1],
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_made_anew(name):
    def scenario(jit):
        (holder, states), draw = generators(), DRAWS[name]
        fn = jit(lambda x: draw(holder, x))
        return [fn(torch.ones(2 + n % 3, 2)) for n in range(12)], states()

    (stats,) = compare(scenario)
    assert stats.cache_misses <= 4


UNREPEATABLE = {
    "array": lambda holder, x: x * torch.from_numpy(holder.new.random(2)),
    "shuffle": lambda holder, x: (np.random.shuffle(order := [1, 2, 3]), x * order[0])[1],
    "seed": lambda holder, x: (holder.own.random(), holder.own.seed(3), x * holder.own.random())[2],
    "new generator": lambda holder, x: x * np.random.default_rng(random.randrange(99)).random(),
}


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_other_uses_of_a_generator_leave_it_where_eager_mode_does(name):
    def scenario(jit):
        (holder, states), draw = generators(), UNREPEATABLE[name]
        fn = jit(lambda x: draw(holder, x))
        return [fn(torch.ones(2)) for _ in range(3)], states()

    compare(scenario, fallback="warn")


def test_the_message_of_an_assertion_that_holds_pins_nothing():
    def fn(x):
        torch._assert(x.shape[0] < 7, f"got {x.shape}")
        return x.sin()

    fast = jit(fn)
    for rows in range(2, 7):
        x = torch.randn(rows)
        torch.testing.assert_close(fast(x), fn(x))
    assert tracecomp.stats(fast).cache_misses == 2
    with pytest.raises(AssertionError, match=r"got torch.Size\(\[9\]\)"):
        fast(torch.ones(9))
