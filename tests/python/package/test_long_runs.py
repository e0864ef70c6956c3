"""What only shows in a real job: leaks, other streams, a full card, forks, and accuracy."""

import copy
import ctypes
import gc
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import ridgeline
from ridgeline import functional, sparse
from ridgeline.nn import SparseLinear

WIDTH = 16


class EveryOp(nn.Module):
    """With no convolution, since PyTorch keeps a plan for each of a convolution's shapes."""

    def __init__(self):
        super().__init__()
        self.batch, self.instance = nn.BatchNorm1d(WIDTH), nn.InstanceNorm1d(WIDTH, affine=True)
        self.group, self.act = nn.GroupNorm(4, WIDTH), nn.PReLU()
        self.tables = nn.ModuleList(weight_norm(nn.Embedding(1, WIDTH)) for _ in range(2))
        dense = nn.Linear(WIDTH, WIDTH)
        dense.weight.data = sparse.prune(dense.weight)
        self.linear = SparseLinear.from_dense(dense)

    def forward(self, x):
        x = torch.relu(self.batch(x) + x)
        x = self.act(self.instance(x))
        x = nn.functional.silu(self.group(x))
        return self.linear(x.transpose(1, 2)) * self.tables[0].weight + self.tables[1].weight


class MallocInfo(ctypes.Structure):
    _fields_ = [("fields", ctypes.c_size_t * 10)]


def memory_in_use(device):
    """Bytes from malloc, Python's own blocks, and bytes on the device."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    fields = mallinfo().fields
    on_device = torch.cuda.memory_allocated() if device == "cuda" else 0
    return fields[4] + fields[7], sys.getallocatedblocks(), on_device


def test_memory_stays_flat_over_changing_shapes(device):
    model = ridgeline.accelerate(EveryOp().to(device))
    lengths = random.Random(0).sample(range(2, 2002), 2000)

    def run(lengths):
        for length in lengths:
            x = torch.randn(length % 3 + 1, WIDTH, length, device=device)
            x = x.mT.contiguous().mT if length % 2 else x
            model.zero_grad()
            model(x.requires_grad_()).sum().backward()

    # Sparse backward is a dense product, and cuBLAS has a bounded cache of each shape's algorithm.
    square = torch.ones(WIDTH, WIDTH, device=device)
    for length in lengths:
        square.new_ones((length % 3 + 1) * length, WIDTH) @ square
    run(lengths[:500])
    before = memory_in_use(device)
    run(lengths[500:])
    heap, blocks, on_device = (b - a for a, b in zip(before, memory_in_use(device), strict=True))
    # One small record for each of the 1500 new shapes would exceed these.
    assert heap < 1500 * 32
    assert blocks < 1500 / 2
    assert on_device == 0


def work_of_every_kind(device):
    """On a GPU, large enough for the kernels whose blocks wait for each other."""
    side, dtype = (96, torch.float16) if device == "cuda" else (12, torch.float32)
    x = torch.randn(2, 32, side, side, side, dtype=dtype, device=device)
    last = x.contiguous(memory_format=torch.channels_last_3d)
    matrix = torch.randn(16 * side, 32 * side, dtype=dtype, device=device)
    packed, g = sparse.compress(sparse.prune(matrix)), matrix[:, 0].clone()
    calls = [
        (x, lambda t: functional.instance_norm(t, activation="relu")),
        (x, lambda t: functional.group_norm(t, 8, activation="silu")),
        (last, lambda t: functional.batch_norm(t, None, None, training=True, residual=t)),
        (last, lambda t: functional.group_norm(t, 8, mask=x[:, :1] > 0)),
        (matrix, lambda t: functional.layer_norm(t, t.shape[1:])),
        (matrix, lambda t: functional.weight_norm(t, g)),
        (matrix[:4], lambda t: sparse.linear(t, packed)),
        (matrix, lambda t: sparse.linear(t, packed)),
    ]

    def run():
        results = []
        for tensor, call in calls:
            leaf = tensor.detach().requires_grad_()
            y = call(leaf)
            results += [y.detach(), *torch.autograd.grad(y, leaf, y.detach() / 64)]
        return results

    return run


@pytest.mark.parametrize(
    ("device", "reserved"),
    [("cpu", 0), *(pytest.param("cuda", n, marks=pytest.mark.gpu) for n in (0, 16, 70, 1000))],
)
def test_eight_threads_on_a_busy_device_get_the_same_bits(device, reserved, monkeypatch):
    monkeypatch.setenv("RIDGELINE_RESERVED_SMS", str(reserved))
    run = work_of_every_kind(device)
    expected = run()
    filler = torch.randn((8192, 8192) if device == "cuda" else (64, 64), device=device).bfloat16()
    torch.get_device_module(device).synchronize()
    together = threading.Barrier(8)

    def in_thread(_):
        streams = [torch.cuda.Stream() if device == "cuda" else None for _ in range(2)]
        together.wait(60)
        same = []
        for _ in range(5):
            with torch.get_device_module(device).stream(streams[0]):
                filler @ filler @ filler
            with torch.get_device_module(device).stream(streams[1]):
                same += [torch.equal(a, b) for a, b in zip(run(), expected, strict=True)]
        return same

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(in_thread, range(8), timeout=120)) == [[True] * 80] * 8


@pytest.mark.gpu
def test_a_full_card_raises_and_then_works():
    x = torch.randn(4, 1024, 4096, device="cuda", requires_grad=True)
    norm, g = ridgeline.nn.BatchNorm1d(1024, device="cuda"), torch.ones(4, device="cuda")
    packed = sparse.compress(sparse.prune(torch.randn(4096, 4096, device="cuda")))
    y = functional.group_norm(x, 4)
    calls = [
        lambda: norm(x),
        lambda: torch.autograd.grad(y, x, x.detach(), retain_graph=True)[0],
        lambda: functional.weight_norm(x, g),
        lambda: functional.weight_norm_many([x, x], [g, g], [0, 0])[1],
        lambda: sparse.linear(x, packed),
        packed.to_dense,
    ]
    expected = [call().detach().cpu() for call in calls]
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        held = []  # whatever the allocator still has of this size
        with pytest.raises(torch.OutOfMemoryError):
            held.extend(torch.empty_like(x) for _ in range(10_000))
        for call in calls:
            with pytest.raises(torch.OutOfMemoryError):
                call()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert norm.num_batches_tracked == 1
    torch.testing.assert_close([call().cpu() for call in calls], expected, rtol=0, atol=0)


class Preprocessed(torch.utils.data.Dataset):
    def __init__(self):
        self.model = ridgeline.accelerate(EveryOp().eval())
        self.inputs = torch.randn(4, 1, WIDTH, 20_000)

    def __len__(self):
        return len(self.inputs)

    @torch.no_grad()
    def __getitem__(self, index):
        return self.model(self.inputs[index])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_after_the_parent_has_used_threads_and_the_device(device):
    data = Preprocessed()
    expected = [data[index] for index in range(len(data))]
    functional.instance_norm(data.inputs[0].to(device))
    loader = torch.utils.data.DataLoader(
        data, None, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    torch.testing.assert_close(list(loader), expected)


def digits_accuracy(model, images, labels):
    """On the last 397 images, after training on the first 1400."""
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    order = torch.Generator().manual_seed(0)
    for _ in range(5):
        for batch in torch.randperm(1400, generator=order).split(50):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimiser.step()
    return (model.eval()(images[1400:]).argmax(1) == labels[1400:]).double().mean().item()


def digit_reader():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU()),
        *(weight_norm(nn.Conv2d(16, 16, 3, 2, 1)), nn.InstanceNorm2d(16, affine=True), nn.PReLU()),
        *(nn.Flatten(), weight_norm(nn.Linear(256, 10))),
    )


def test_digits_reach_the_same_accuracy(device):
    """The data is Alpaydin and Kaynak's, from the UCI repository, as scikit-learn ships it."""
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32, device=device)
    labels = torch.tensor(digits.target, device=device)
    plain = digit_reader().to(device)
    fast = ridgeline.accelerate(copy.deepcopy(plain))
    expected, found = (digits_accuracy(model, images, labels) for model in (plain, fast))
    assert min(expected, found) > 0.94
    assert found == pytest.approx(expected, abs=0.01)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_restored_model_exports(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, x = digit_reader(), torch.randn(3, 1, 8, 8)
    model = ridgeline.accelerate(nn.SyncBatchNorm.convert_sync_batchnorm(model))
    model(x).sum().backward()
    expected = model.eval()(x).detach()

    program = torch.export.export(ridgeline.restore(model), (x,))
    assert not any("ridgeline" in str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(x), expected)

    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], verbose=False)
    (found,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), expected)
