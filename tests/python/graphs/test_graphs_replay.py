"""What is replayed gives what the ordinary call would."""

import collections
import copy
import dataclasses
import functools
import gc
import logging
import pickle
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from replays import RUNS, Net, assert_same, image, is_replayed, twins
from torch import nn

import ridgeline
from ridgeline._graphs import candidates, replayer
from ridgeline._torch import native


def test_the_third_call_is_replayed(device):
    plain, fast = twins(device)
    assert [is_replayed(fast, image(device)) for _ in range(4)] == [False, False, True, True]
    assert_same(plain, fast, lambda: image(device))
    assert ridgeline.explain(fast).splitlines()[-2:] == [
        "CUDA graphs of the model: 1 held, 6 calls replayed",
        "  1 call not replayed: none like it had come before",
    ]


def test_results_are_the_callers_to_keep(device):
    plain, fast = twins(device)
    inputs = [image(device, side) for side in (8, 12) * 5]
    results = [fast(x) for x in inputs]
    results[5].zero_()
    for x, found in zip(inputs[6:], results[6:], strict=True):
        assert torch.equal(found, plain(x))
    assert not results[5].any()


def test_inference_mode_and_no_grad_share_a_graph(device):
    plain, fast = twins(device)
    with torch.inference_mode():
        assert_same(plain, fast, lambda: image(device))
        assert fast(image(device)).is_inference()
    assert is_replayed(fast, image(device))
    assert not fast(image(device)).is_inference()


CHANGES = {
    "load_state_dict": lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}),
    "assigned state": lambda m: m.load_state_dict(
        {k: v + 1 for k, v in m.state_dict().items()}, assign=True
    ),
    "written data": lambda m: m.head.weight.data.mul_(2),
    "new data": lambda m: setattr(m.head.weight, "data", m.head.weight * 2),
    "new strides": lambda m: m.body[0].weight.transpose_(2, 3),
    "new parameter": lambda m: setattr(m.head, "bias", nn.Parameter(m.head.bias + 1)),
    "no parameter": lambda m: setattr(m.head, "bias", None),
    "new buffer": lambda m: setattr(m, "shift", m.shift + 1),
    "replaced layer": lambda m: m.body.__setitem__(2, nn.Tanh()),
    "added layer": lambda m: m.body.append(nn.Sigmoid()),
    "new class": lambda m: setattr(m.body[2], "__class__", nn.SiLU),
    "new forward": lambda m: setattr(m.head, "forward", lambda y: y[:, :4] + 1),
    "attribute": lambda m: setattr(m, "gain", 2.0),
    "new attribute": lambda m: setattr(m, "offset", 2.0),
    "child's attribute": lambda m: setattr(m.body[1], "eps", 0.5),
    "list": lambda m: m.terms.append(3.0),
    "item": lambda m: m.terms.__setitem__(0, 3.0),
    "array": lambda m: m.array.fill(2),
    "nested slot": lambda m: setattr(m.config.inner, "scale", 2.0),
    "partial": lambda m: m.config.inner.finish.keywords.update(other=2.0),
    "config": lambda m: setattr(m.config, "power", 2),
    "weight norm": lambda m: nn.utils.parametrizations.weight_norm(
        m.head
    ).parametrizations.weight.original0.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_are_noticed(change, device):
    plain, fast = twins(device)
    x = image(device)
    assert_same(plain, fast, lambda: x)
    before = fast(x)
    CHANGES[change](plain), CHANGES[change](fast)
    assert_same(plain, fast, lambda: x)
    assert is_replayed(fast, x)
    assert not torch.equal(fast(x), before)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(Net, "offset", 3.0), (nn.ReLU, "forward", lambda _, x: -x), (nn.functional, "linear", None)],
)
def test_patches_are_noticed(owner, name, value, device, monkeypatch):
    plain, fast = twins(device)
    assert_same(plain, fast, lambda: image(device))
    monkeypatch.setattr(owner, name, value or (lambda x, weight, bias: x @ weight.T))
    assert_same(plain, fast, lambda: image(device))
    assert is_replayed(fast, image(device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_other_dtypes(dtype, device):
    plain, fast = twins(device)
    for each in (torch.float32, dtype, torch.float32):
        assert_same(plain.to(each), fast.to(each), functools.partial(image, device, dtype=each))
        assert is_replayed(fast, image(device, dtype=each))


def test_autocast_casts_the_present_weights(device):
    plain, fast = twins(device)
    assert_same(plain, fast, lambda: image(device))
    for dtype in (torch.bfloat16, torch.float16, torch.bfloat16):
        with torch.autocast(device, dtype):
            assert_same(plain, fast, lambda: image(device))
            assert is_replayed(fast, image(device))
        plain.head.weight.mul_(2), fast.head.weight.mul_(2)
    assert_same(plain, fast, lambda: image(device))


def test_backend_settings_get_graphs_of_their_own(device):
    plain, fast = twins(device)
    assert_same(plain, fast, lambda: image(device))
    with torch.backends.cudnn.flags(enabled=False):
        assert not is_replayed(fast, image(device))


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
@pytest.mark.parametrize("name", ["", "body.1"])
def test_hooks_run(name, register, device):
    plain, fast = twins(device)
    assert_same(plain, fast, lambda: image(device))
    seen = []
    with getattr(fast.get_submodule(name), register)(lambda *_: seen.append(1)):
        assert_same(plain, fast, lambda: image(device), calls=5)
        assert len(seen) == 5
        assert f"{name or 'it'} has a hook ({__file__}:" in ridgeline.explain(fast)
    assert [is_replayed(fast, image(device)) for _ in range(2)] == [False, True]


def test_hooks_on_every_module_run(device):
    _, fast = twins(device)
    assert [is_replayed(fast, image(device)) for _ in range(3)][-1]
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not is_replayed(fast, image(device))


def test_training_between_evaluations(device):
    plain, fast = twins(device)
    x = image(device)
    for _ in range(2):
        assert_same(plain.eval(), fast.eval(), lambda: x)
        assert is_replayed(fast, x)
        for model in (plain, fast):
            torch.manual_seed(1)
            with torch.enable_grad():
                assert model(x).requires_grad
                model.train()(x).sum().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            model(x)
    assert fast.body[1].num_batches_tracked == 4
    assert "4 calls not replayed: it is in training mode" in ridgeline.explain(fast)
    assert "2 calls not replayed: gradients are on" in ridgeline.explain(fast)


def test_other_arguments_tell_calls_apart(device):
    plain, fast = twins(device, lambda _, y, by=1: (y.long() * by, 1 / (y.abs() * by)))
    for by in (1, 1.0, True, 0.0, -0.0, float("nan"), 2):
        assert_same(plain, fast, lambda: image(device), by=by)
        assert is_replayed(fast, image(device), by=by)


def test_layouts_and_shared_arguments(device):
    plain, fast = twins(device, lambda _, y, more: y + (more[0] is more[1]) + more[1]["a"].sum())
    x, term = image(device, 16), torch.randn(4, device=device)
    views = (x, x.to(memory_format=torch.channels_last), x[..., ::2], x[:1].expand_as(x))
    for view in views:
        for _ in range(4):
            more = [term, {"a": view.mul_(1.1) if view is x else term.add_(1)}]
            torch.testing.assert_close(fast(view, more), plain(view, more))
        assert is_replayed(fast, view, more)

    plain, fast = twins(device, lambda _, y, a, b: y + (a is b) + 2 * a - b)
    for other in (term, term + 1):
        assert_same(plain, fast, lambda: x, term, other)


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    more: object


Pair = collections.namedtuple("Pair", "first second")


def test_results_keep_their_structure(device):
    def finish(self, y):
        return Output(y, {"pair": Pair(y, [y.T, None]), "top": y.max(1), "own": self.head.weight})

    plain, fast = twins(device, finish)
    for _ in range(4):
        x = image(device)
        found, expected = fast(x), plain(x)
        torch.testing.assert_close(vars(found), vars(expected), rtol=0, atol=0)
        assert found.more["pair"].first is found.logits
        assert found.more["own"] is fast.head.weight
        assert type(found.more["top"]) is type(expected.more["top"])
        found.more["pair"].second.clear()
    assert is_replayed(fast, x)


def test_a_forward_may_store_what_it_stored_before(device):
    def finish(self, y):
        self.last_shape, self.width = y.shape, 1000.0 + len(y)
        if not hasattr(self, "table"):
            self.table = torch.arange(4, device=y.device)
        return y + self.table

    plain, fast = twins(device, finish)
    assert_same(plain, fast, lambda: image(device))
    assert is_replayed(fast, image(device))


@pytest.mark.parametrize("form", [nn.utils.parametrizations.weight_norm, ridgeline.nn.weight_norm])
def test_weight_norms(form, device):
    models = [Net(), Net()]
    for model in models:
        form(model.head), form(model.body[0])
        model.load_state_dict(models[0].state_dict())
        ridgeline.accelerate(model.to(device).eval(), graphs=model is models[1])
    for step in range(3):
        assert_same(*models, lambda: image(device))
        assert is_replayed(models[1], image(device))
        for model in models:
            for parameter in model.parameters():
                parameter.add_(0.1)
            if step == 1:
                ridgeline.nn.fold_weight_norms(model)


def test_graphs_and_keys_are_bounded(device, monkeypatch):
    monkeypatch.setattr(replayer, "MOST_GRAPHS", 3)
    for module in (candidates, replayer):
        monkeypatch.setattr(module, "MOST_KEYS", 5)
    plain, fast = twins(device, lambda _, y, by: y * by)
    for by in range(6):
        assert_same(plain, fast, lambda: image(device), by, calls=2)
    assert "3 held" in ridgeline.explain(fast)
    assert [is_replayed(fast, image(device), by) for by in (5, 4, 3, 2)] == [1, 1, 1, 0]
    for by in range(10, 30):
        fast(image(device), by)
        fast(image(device).flip(0).mT, by)
        fast(image(device), -by)
    kept = fast._ridgeline_graphs._candidates
    assert len(kept.by_outline) == 5
    assert 0 < len(fast._ridgeline_graphs._outlines) <= 10
    assert 0 < len(kept.by_key) <= 5


def test_an_attribute_that_keeps_changing_stops_the_captures(device, monkeypatch):
    monkeypatch.setattr(replayer, "FULL_BUDGET", 4)
    plain, fast = twins(device)
    RUNS.clear()
    for step in range(40):
        plain.gain = fast.gain = step
        assert_same(plain, fast, lambda: image(device), calls=1)
    assert RUNS.count(id(fast)) == 40 + 4
    assert "change too often" in ridgeline.explain(fast)


def test_shapes_that_come_just_twice_stop_the_captures(device):
    plain, fast = twins(device, lambda _, y, by: y * by)
    for by in range(20):
        assert_same(plain, fast, lambda: image(device), by, calls=2)
    assert "4 held, 0 calls replayed" in ridgeline.explain(fast)


def test_any_object_may_be_an_attribute(device):
    class Config:
        term = 1.0

    plain, fast = twins(device, lambda self, y: y + self.settings.term)
    for model in (plain, fast):
        model.settings, model.local, model.log = Config, threading.local(), logging.getLogger()
        vars(model).update(alive=weakref.proxy(plain), dead=weakref.proxy(Config()))
        model.vocabulary = list(range(10_000))
    for Config.term in (1.0, 2.0):
        assert_same(plain, fast, lambda: image(device))
        assert is_replayed(fast, image(device))


def test_a_hook_on_a_module_in_a_list_runs(device):
    _, fast = twins(device, lambda self, y: self.hidden[0](y))
    fast.hidden, seen = [nn.Tanh()], []
    fast.hidden[0].register_forward_hook(lambda *_: seen.append(1))
    for _ in range(5):
        fast(image(device))
    assert len(seen) == 5


def test_what_another_thread_writes_during_a_capture_stays(device):
    def finish(self, y):
        if RUNS.count(id(self)) == 3:
            writer = threading.Thread(target=self.terms.append, args=(2.0,))
            writer.start(), writer.join()
        return y * y.sum().item()

    _, fast = twins(device, finish)
    RUNS.clear()
    fast(image(device)), fast(image(device))
    assert fast.terms == [0.5, 2.0]


def test_a_class_with_its_own_way_of_pickling_says_so():
    with pytest.warns(UserWarning, match="no faster"):
        model = ridgeline.accelerate(nn.LSTM(4, 4), graphs=True)
    assert "No CUDA graphs of the model as a whole: LSTM has its own" in ridgeline.explain(model)
    assert "graphs" not in ridgeline.explain(ridgeline.restore(model))


def test_hidden_states_of_transformers(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.ViTConfig(num_hidden_layers=2, image_size=8, patch_size=4, **sizes)
    config._attn_implementation = "eager"  # in a capture, SDPA gets a mask and so another kernel
    plain = transformers.ViTModel(config).to(device).eval()
    whole, in_parts = (copy.deepcopy(ridgeline.accelerate(plain)) for _ in range(2))
    ridgeline.accelerate(whole, graphs=True)
    layer = next(each for each in in_parts.modules() if type(each).__name__ == "ViTLayer")
    ridgeline.accelerate(layer, graphs=True)
    for fast in (whole, in_parts):
        assert_same(plain, fast, lambda: image(device), calls=6, output_hidden_states=True)
    assert "4 calls replayed" in ridgeline.explain(whole)


def test_new_shapes_and_refused_calls_are_not_looked_at_closely(device, monkeypatch):
    looked = []
    monkeypatch.setattr(replayer, "check_setting", lambda: looked.append(1))
    _, fast = twins(device, lambda _, y: y * y.sum().item())
    for side in range(8, 20):
        fast(image(device, side))
    assert not looked
    for _ in range(31):
        fast(image(device))
    assert len(looked) == len((2, 4, 8, 16, 32))


def test_outlines():
    def outline(*args, **kwargs):
        return native.fingerprint_arguments(args, kwargs)

    def samples():
        values = [torch.ones(2, 3), torch.ones(3, 2), torch.ones(2, 3).half(), torch.ones(())]
        values += [None, True, 1, 1.0, float("nan"), 1 << 70, "1"]
        return [f(v) for v in values for f in (outline, lambda v: outline(a=v))]

    assert samples() == samples()
    assert len({None, *samples()}) == 1 + len(samples())
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    for other in ([1], {}, object(), torch.ones(1).to_sparse(), nested):
        assert outline(other) is outline(1, a=other) is None


def test_calls_with_one_outline_get_their_own_graphs(device):
    plain, fast = twins(device, lambda _, y, by: y * (by[0] or y.sum().item()))
    for by in ([0], [2], [3]) * 2:
        assert_same(plain, fast, lambda: image(device), by)
    assert [is_replayed(fast, image(device), [by]) for by in (0, 2, 3)] == [False, True, True]


def test_random_numbers_are_those_of_ordinary_calls(device):
    plain, fast = twins(device, lambda _, y: y + torch.randn_like(y))
    plain.body[3].train(), fast.body[3].train()
    x, outcomes = image(device), []
    for model in (plain, fast):
        torch.manual_seed(1)
        outcomes.append([model(x) for _ in range(6)])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert is_replayed(fast, x)


def test_a_refused_call_does_not_stand_for_one_that_it_takes_turns_with(device):
    plain, fast = twins(device, lambda _, y, by=1, waits=0: y * (y.sum().item() if waits else by))
    for kinds in ([{"by": 1}, {"waits": 1}], [{"by": 2, "waits": w} for w in ([], [1])]):
        for kwargs in kinds * 4:
            assert_same(plain, fast, lambda: image(device), calls=1, **kwargs)
        assert [is_replayed(fast, image(device), **kwargs) for kwargs in kinds] == [True, False]


def test_threads(device):
    plain, fast = twins(device)

    ready = threading.Barrier(4, timeout=60)

    def work(side):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.no_grad(), torch.cuda.stream(stream):
            inputs = [image(device, side) for _ in range(30)]
            ready.wait()
            results = [fast(x) for x in inputs]
            return all(torch.equal(y, plain(x)) for x, y in zip(inputs, results, strict=True))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, (8, 8, 32, 64)))
    # Two calls of each shape are not replayed, or three if two threads begin at the same moment.
    assert re.search("3 held, 11[34] calls replayed", ridgeline.explain(fast))


def test_copies_capture_their_own_graphs(device):
    plain, fast = twins(device, first)
    assert_same(plain, fast, lambda: image(device))
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        fast.head.bias.add_(1)
        other.load_state_dict(plain.state_dict())
        assert_same(plain, other, lambda: image(device))
        assert is_replayed(other, image(device))


def first(_, y):
    return y[0]


def test_switching_off(device):
    plain, fast = twins(device)
    assert_same(plain, fast, lambda: image(device))
    assert is_replayed(ridgeline.accelerate(fast, graphs=True), image(device))
    assert not is_replayed(ridgeline.accelerate(fast), image(device))
    assert vars(fast).keys() == vars(plain).keys()
    ridgeline.restore(ridgeline.accelerate(fast, graphs=True))
    assert vars(fast).keys() == vars(Net()).keys()


def test_a_deleted_model_is_freed(device):
    plain, fast = twins(device)
    assert_same(plain, fast, functools.partial(image, device))
    weight = weakref.ref(fast.head.weight)
    del fast
    gc.collect()
    assert weight() is None


def test_the_models_in_a_container_get_graphs(device):
    models = ridgeline.accelerate(nn.ModuleList([Net(), Net()]).to(device).eval(), graphs=True)
    for model in models:
        assert [is_replayed(model, image(device)) for _ in range(3)] == [False, False, True]


def test_a_part_is_replayed_inside_a_model_that_is_not(device):
    inner = ridgeline.accelerate(Net().to(device).eval(), graphs=True)
    outer = ridgeline.accelerate(nn.Sequential(inner).eval(), graphs=True)
    outer.register_forward_hook(lambda *_: None)
    RUNS.clear()
    results = [outer(torch.ones(2, 3, 8, 8, device=device)) for _ in range(5)]
    assert len(RUNS) == 3
    assert torch.equal(results[0], results[-1])


def test_a_compiled_model_is_left_to_the_compiler(device):
    plain, fast = twins(device)
    compiled = torch.compile(fast, backend="eager", fullgraph=True)
    for _ in range(3):
        x = image(device)
        torch.testing.assert_close(compiled(x), plain(x))
    assert "no call yet, or only of its methods or under torch.compile" in ridgeline.explain(fast)


def test_without_a_gpu_nothing_changes():
    plain, fast = twins("cpu")
    with torch.no_grad():
        assert_same(plain, fast, lambda: image("cpu"))
    assert "3 calls not replayed: an argument is not on a GPU" in ridgeline.explain(fast)


def test_graphs_must_be_a_bool():
    with pytest.raises(TypeError, match="graphs must be True or False, got 'yes'"):
        ridgeline.accelerate(Net(), graphs="yes")
