"""What only a real CUDA graph shows: memory, random numbers, other captures, and real models."""

import copy
import functools
import gc

import pytest
import torch
from replays import Net, assert_same, image, is_replayed, twins
from torch import nn

import ridgeline
from ridgeline._bench import zoo

pytestmark = pytest.mark.gpu
small_image = functools.partial(image, "cuda")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def reserved():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def test_unread_random_numbers_on_the_host_are_still_drawn():
    def finish(self, y):
        chance, _ = torch.rand(()), torch.randint(9, (3,))
        return -y if self.training and chance < 0.5 else y

    plain, fast = twins("cuda", finish)
    x, outcomes = small_image(), []
    for model in (plain, fast):
        torch.manual_seed(1)
        outcomes.append([(model(x), torch.rand(())) for _ in range(6)])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert is_replayed(fast, x)


def test_values_on_the_host_are_noticed():
    def finish(self, y):
        y[y > 9] = 0
        small = torch.tensor([[0.5], [0.1]], device=y.device) + self.factor.to(
            y.device, torch.int32
        )
        return (y * self.factor / torch.tensor(2.0).sqrt() + small)[:, [0, 2]]

    plain, fast = twins("cuda", finish)
    plain.factor = fast.factor = torch.tensor(2.0)
    for _ in range(2):
        assert_same(plain, fast, small_image)
        assert is_replayed(fast, small_image())
        plain.factor.data.add_(1)


def test_weights_that_have_been_away():
    plain, fast = twins("cuda")
    assert_same(plain, fast, small_image)
    fast.cpu()
    filler = [torch.full_like(each, torch.nan) for each in plain.parameters()]
    assert_same(plain, fast.cuda(), small_image)
    assert is_replayed(fast, small_image())
    assert all(each.isnan().all() for each in filler)


def test_graphs_share_their_memory_and_give_it_back():
    scratch = 256 << 20

    def finish(_, y, by):
        return y + torch.full((scratch // 4,), by, device=y.device).amax()

    assert_same(*twins("cuda"), small_image)  # for what cuBLAS keeps
    before = reserved()
    models = [twins("cuda", finish) for _ in range(2)]
    for by in (1.0, 2.0, 3.0) * 2:
        for pair in models:
            assert_same(*pair, small_image, by)
    assert scratch <= reserved() - before < 1.5 * scratch
    del models, pair
    assert reserved() <= before


def test_training_gets_the_memory_of_a_large_pool():
    size = torch.cuda.get_device_properties().total_memory // 32
    plain, fast = twins("cuda", lambda _, y: y + y.new_ones(size // 4).amax())
    assert_same(plain, fast, small_image)
    before = reserved()
    fast.train()(small_image())
    assert reserved() <= before - size


def test_shapes_that_never_repeat_take_no_memory():
    _, fast = twins("cuda")
    fast(image("cuda", 200))
    before = reserved()
    for side in range(8, 60):
        fast(image("cuda", side))
    assert reserved() <= before
    assert "0 held" in ridgeline.explain(fast)


def test_a_capture_without_memory_leaves_the_model_working():
    def finish(_, y):
        size = 1 << 44 if torch.cuda.is_current_stream_capturing() else 1
        return y + torch.zeros(size, device=y.device)[0]

    plain, fast = twins("cuda", finish)
    assert_same(plain, fast, small_image)
    assert "its capture raised OutOfMemoryError" in ridgeline.explain(fast)


def test_a_graph_that_is_slower_is_not_used():
    def finish(_, y):
        torch.cuda._sleep(10**9 if torch.cuda.is_current_stream_capturing() else 1)
        return y

    plain, fast = twins("cuda", finish)
    assert_same(plain, fast, small_image, calls=3)
    assert "2 calls not replayed: a trial replay was no faster" in ridgeline.explain(fast)


def test_inside_the_users_own_capture():
    plain, fast = twins("cuda")
    assert_same(plain, fast, small_image)
    x, graph = small_image(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fast(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, plain(x))


def test_graphs_outlive_the_workspaces_of_cublas():
    wide = nn.Sequential(nn.Linear(1 << 16, 16), nn.LayerNorm(16)).cuda().eval()
    for _ in range(2):
        plain, fast = wide, ridgeline.accelerate(copy.deepcopy(wide), graphs=True)
        for _ in range(2):
            assert_same(plain, fast, lambda: torch.randn(16, 1 << 16, device="cuda"))
            torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does
            reserved()


def test_training_with_make_graphed_callables():
    plain = Net().cuda()
    plain.body[3].p = 0
    fast, x = ridgeline.accelerate(copy.deepcopy(plain)), small_image()
    with torch.enable_grad():
        torch.cuda.make_graphed_callables(fast, (x,))
        for model in (plain, fast):
            model(x + 1).square().sum().backward()
    torch.testing.assert_close(fast.head.weight.grad, plain.head.weight.grad, rtol=1e-4, atol=1e-5)


def test_sparse_layers():
    dense = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 128)).cuda().half().eval()
    plain = ridgeline.sparse.sparsify(dense)
    fast = ridgeline.accelerate(copy.deepcopy(plain), graphs=True)
    assert_same(plain, fast, lambda: torch.randn(4, 256, device="cuda").half())
    assert "2 calls replayed" in ridgeline.explain(fast)


@pytest.mark.parametrize("name", ["Bert", "Llama"])
def test_transformers(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = getattr(transformers, f"{name}Config")(num_hidden_layers=2, vocab_size=100, **sizes)
    plain = getattr(transformers, f"{name}Model")(config).cuda().eval()
    fast = ridgeline.accelerate(copy.deepcopy(plain), graphs=True)
    results = []
    for length in (12, 12, 9, 12, 5):
        tokens = torch.randint(100, (2, 12), device="cuda")
        mask = (torch.arange(12, device="cuda") < length).long().repeat(2, 1)
        results.append([model(tokens, attention_mask=mask) for model in (fast, plain)])
    for found, expected in results:
        assert type(found) is type(expected)
        torch.testing.assert_close(found[0], expected[0], rtol=1e-4, atol=1e-5)
        if name == "Llama":
            keys = (each.past_key_values.layers[1].keys for each in (found, expected))
            torch.testing.assert_close(*keys, rtol=1e-4, atol=1e-5)
    assert "3 calls replayed" in ridgeline.explain(fast), ridgeline.explain(fast)


def test_wav2vec2():
    pytest.importorskip("transformers")
    (architecture,) = (each for each in zoo.ARCHITECTURES if each.title == "Wav2Vec2")
    plain = architecture.model().cuda().eval()
    fast = ridgeline.accelerate(copy.deepcopy(plain), graphs=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for clip in torch.randn(4, 1, 4000, device="cuda"):
            torch.testing.assert_close(fast(clip)[0], plain(clip)[0], rtol=1e-4, atol=1e-4)
    assert "2 calls replayed" in ridgeline.explain(fast), ridgeline.explain(fast)
