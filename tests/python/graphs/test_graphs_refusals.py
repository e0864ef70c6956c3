"""What cannot be replayed runs as before, and `explain` says why."""

import itertools
import random
import re

import numpy as np
import pytest
import torch
from replays import RUNS, assert_same, image, is_replayed, twins
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import ridgeline

OUTSIDE = {}


def counts(self, y):
    self.gain += 1
    return y


def remembers(self, y):
    self.last = y + getattr(self, "last", 0)
    return self.last


def waits_with_a_flag_set(self, y):
    self.gain *= 2
    y = y * y.sum().item()
    self.gain /= 2
    return y


def waits_with_a_stack(self, y):
    self.terms.append(y)
    return y.sum().item() * self.terms.pop()


def catches(self, y):
    try:
        return y * y.sum().item()
    except Exception:
        return y


def own_generator(self, y):
    if not hasattr(self, "generator"):
        self.generator = np.random.default_rng(0)
    return y + (self.generator.random() < 0.1)


def seeds(self, y):
    torch.manual_seed(1)
    return y + 1e-3 * torch.rand_like(y)


def rewinds(self, y):
    with torch.random.fork_rng(devices=[]):
        torch.rand(())
    return y


def updates_statistics(self, y):
    return functional.batch_norm(y, self.shift, self.head.bias.data, training=True)


def joins_no_stream(self, y):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.ones(1, device=y.device)
    return y


HERE = rf" \({re.escape(__file__)}:\d+\)"
WAITS = "it waits for the GPU" + HERE
COPIES = "it waits for the GPU, to copy to or from the host" + HERE
RANDOM = "it draws random numbers on the host"

ANYWHERE = {
    "item": (lambda _, y: y * y.sum().item(), WAITS),
    "branch": (lambda _, y: y if y.sum() > 0 else -y, WAITS),
    "mask": (lambda _, y: y[y > 0], WAITS),
    "nonzero": (lambda _, y: torch.where(y > 0), WAITS),
    "caught": (catches, WAITS),
    "flag": (waits_with_a_flag_set, WAITS),
    "stack": (waits_with_a_stack, WAITS),
    "gradient": (torch.enable_grad()(lambda self, y: y + self.head.bias), "with a gradient"),
    "counter": (counts, "it changes its attribute gain"),
    "memory": (remembers, "it changes its attribute last"),
    "history": (lambda self, y: self.terms.append(1) or y, "it changes its attribute terms"),
    "buffer": (lambda self, y: y + self.shift[:2].add_(1).sum(), "it writes to shift" + HERE),
    "statistics": (updates_statistics, "it writes to (shift|head.bias)" + HERE),
    "global": (lambda _, y: y + OUTSIDE["term"], "neither an argument nor an attribute" + HERE),
    "random": (lambda _, y: y + (random.random() < 0.1), RANDOM),
    "numpy": (lambda _, y: y + (np.random.rand() < 0.1), RANDOM),
    "generator": (own_generator, RANDOM),
    "seed": (seeds, "it seeds or rewinds a random generator"),
}
ON_A_GPU = {
    "cpu": (lambda _, y: y.cpu(), COPIES),
    "tolist": (lambda _, y: y * y.tolist()[0][0], COPIES),
    "tensor": (lambda _, y: y + torch.tensor([1.0] * 99, device=y.device).sum(), COPIES),
    "list index": (lambda _, y: y[:, [0, 2] * 50], COPIES),
    "host index": (lambda _, y: y[torch.arange(2)], COPIES),
    "torch.rand": (lambda _, y: y + torch.rand(()), RANDOM + HERE),
    "torch.rand in a branch": (lambda _, y: y if torch.rand(()) < 0.9 else -y, RANDOM + HERE),
    "torch.rand as a list": (lambda _, y: y + torch.rand(2).tolist()[0], RANDOM + HERE),
    "torch.rand as an array": (lambda _, y: y + torch.rand(2).numpy()[0], RANDOM),
    "torch.rand in a list": (lambda _, y: y + torch.cat([torch.rand(1)])[0], RANDOM + HERE),
    "torch.rand returned": (lambda _, y: (y, torch.rand(())), "it returns a Tensor"),
    "torch.rand in a tensor": (lambda _, y: y + torch.tensor([torch.rand(())])[0], RANDOM),
    "fork_rng": (rewinds, "it seeds or rewinds a random generator"),
    "uniform_": (lambda _, y: y + torch.empty(()).uniform_(), RANDOM + HERE),
    "synchronize": (lambda _, y: torch.cuda.synchronize() or y, "its capture raised .*" + HERE),
    "inverse": (lambda _, y: torch.linalg.inv(y[:, :2]), "its capture raised|it waits"),
    "stream": (joins_no_stream, "its capture raised"),
}


def check_refusal(finish, reason, device):
    outcomes = []
    for model in twins(device, finish):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        results = []
        for step in range(6):
            OUTSIDE["term"] = torch.full((4,), step, device=device)
            results.append(model(image(device)))
        outcomes.append((results, model.state_dict(), model.gain, random.random(), torch.rand(())))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert re.search(f"5 calls not replayed: .*({reason})", text := ridgeline.explain(model)), text

    plain, fast = twins(device)  # CUDA and the pool are still usable
    assert_same(plain, fast, lambda: image(device))
    assert is_replayed(fast, image(device))


@pytest.mark.parametrize("name", ANYWHERE)
def test_refusals(name, device):
    check_refusal(*ANYWHERE[name], device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_GPU)
def test_refusals_on_a_gpu(name):
    with torch.no_grad():
        check_refusal(*ON_A_GPU[name], "cuda")
    torch.cuda.empty_cache()
    assert torch.ones(4).pin_memory().cuda(non_blocking=True).sum() == 4


def test_a_trial_replay_finds_what_nothing_else_sees(device):
    count = itertools.count(1)
    _, fast = twins(device, lambda _, y: torch.full_like(y, next(count)))
    assert [fast(image(device))[0, 0] for _ in range(5)] == [1, 2, 4, 5, 6]  # the capture took 3
    assert "a trial replay gave another result" in ridgeline.explain(fast)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_an_input(mode, device):
    _, fast = twins(device, lambda _, y, total: total[1:].add_(1).sum() + y)
    with mode():
        total = torch.zeros(3, device=device)
        for _ in range(5):
            fast(image(device), total)
    assert total.tolist() == [0, 5, 5]
    assert "it writes to an input" in ridgeline.explain(fast)


def test_a_norm_in_training_mode(device):
    plain, fast = twins(device)
    assert_same(plain, fast, lambda: image(device))
    plain.body[1].train(), fast.body[1].train()
    assert_same(plain, fast, lambda: image(device))
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    assert "it writes to body.1." in ridgeline.explain(fast)


class Cache(list):
    pass


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(list, "it changes a list or dict"), (Cache, "an argument is a Cache, which may change")],
)
def test_a_cache_is_filled(kind, reason, device):
    plain, fast = twins(device, lambda _, y, cache: cache.append(y))
    for _ in range(4):
        x, found, expected = image(device), kind(), kind()
        fast(x, found), plain(x, expected)
        torch.testing.assert_close(found, expected)
    assert reason in ridgeline.explain(fast)


def test_a_result_that_cannot_be_copied(device):
    plain, fast = twins(device, lambda _, y: lambda: y)
    assert_same(lambda x: plain(x)(), lambda x: fast(x)(), lambda: image(device))
    assert "it returns a function" in ridgeline.explain(fast)


def test_a_mode_sees_every_op(device):
    _, fast = twins(device)
    assert [is_replayed(fast, image(device)) for _ in range(3)][-1]
    with FlopCounterMode(display=False) as counter:
        fast(image(device))
    assert counter.get_total_flops() > 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("scripts", [False, True][: 1 + hasattr(torch.jit, "script")])
def test_a_compiled_part(scripts, device):
    plain, fast = twins(device)
    fast.head = (
        torch.jit.script(fast.head) if scripts else torch.compile(fast.head, backend="eager")
    )
    assert_same(plain, fast, lambda: image(device))
    assert "head is compiled" in ridgeline.explain(fast)


def test_the_models_own_errors_come_through(device):
    plain, fast = twins(device)
    for _ in range(4):
        with pytest.raises(RuntimeError, match="channels"):
            fast(torch.zeros(2, 5, 8, 8, device=device))
    assert_same(plain, fast, lambda: image(device))
    assert is_replayed(fast, image(device))


def test_a_refused_call_is_captured_again_only_after_a_change(device):
    _, fast = twins(device, ANYWHERE["item"][0])
    RUNS.clear()
    for _ in range(60):
        fast(image(device))
    assert len(RUNS) == 60 + 1
    fast.extra = lambda _, y: y
    assert [is_replayed(fast, image(device)) for _ in range(5)] == [0, 0, 0, 0, 1]
