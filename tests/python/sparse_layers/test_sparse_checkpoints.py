"""Saving and loading, and the files of earlier releases and other tools."""

import copy
import json
import os
import struct
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

from ridgeline import sparse
from ridgeline.nn import SparseLinear
from sparse_oracle import FLOAT8, every_dtype, same

SAMPLES = Path(__file__).parents[1] / "samples"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 12)
        self.body = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Linear(8, 12, False))
        self.head = nn.Linear(12, 10, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("offsets", torch.arange(12.0), persistent=False)

    def forward(self):
        tokens = torch.arange(10, device=self.offsets.device)
        return self.head(self.body(self.embedding(tokens) + self.offsets))


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "net.safetensors"
    sparse.save(sparse.sparsify(Net(), dtype=torch.int8), path)
    return path


@every_dtype
@pytest.mark.parametrize("target", ["dense", "sparse", "meta"])
def test_round_trip(dtype, target, device, tmp_path):
    model = sparse.sparsify(Net().to(device), dtype=dtype)
    model()
    sparse.save(model, tmp_path)
    with torch.device("meta" if target == "meta" else "cpu"):
        other = Net() if target == "meta" else Net().to(model.offsets.dtype)
    if target == "sparse":
        sparse.sparsify(other)
    assert sparse.load(other, str(tmp_path / "sparse.safetensors")) is other
    (tmp_path / "sparse.safetensors").write_bytes(b"")  # the model must not lean on the file
    assert other.head.weight is other.embedding.weight
    assert other.body[0].weight.dtype == dtype
    assert same(other.to(device).eval()(), model.eval()())


def test_a_dense_file_in_the_folder_is_neither_replaced_nor_read(tmp_path):
    model, dense = sparse.sparsify(Net()).eval(), tmp_path / "model.safetensors"
    dense.write_bytes(b"dense")
    sparse.save(model, tmp_path)
    assert dense.read_bytes() == b"dense"
    assert same(sparse.load(Net(), tmp_path).eval()(), model())


def test_a_folder_from_another_tool_has_transformers_file_name(saved):
    expected = sparse.load(Net(), saved).eval()()
    saved.rename(saved.with_name("model.safetensors"))
    assert same(sparse.load(Net(), saved.parent).eval()(), expected)


def test_a_trailing_slash_makes_a_folder(tmp_path):
    sparse.save(Net(), f"{tmp_path}/new/")
    assert os.listdir(tmp_path / "new") == ["sparse.safetensors"]


def test_files_pass_between_compiled_and_plain_models(tmp_path):
    model = sparse.sparsify(Net()).eval()
    sparse.save(torch.compile(model, backend="eager"), tmp_path)
    assert same(sparse.load(Net(), tmp_path).eval()(), model())
    compiled = torch.compile(Net().eval(), backend="eager")
    compiled()
    assert sparse.load(compiled, tmp_path) is compiled
    assert same(compiled(), model())


def test_a_tied_model_takes_two_tensors_only_if_they_are_equal(tmp_path):
    untied = sparse.sparsify(Net()).eval()
    untied.head.weight = nn.Parameter(untied.embedding.weight.detach().clone())
    sparse.save(untied, tmp_path)
    assert same(sparse.load(Net(), tmp_path).eval()(), untied())
    untied.head.weight.data += 1
    sparse.save(untied, tmp_path)
    with pytest.raises(ValueError, match=r"embedding\.weight and head\.weight differ"):
        sparse.load(Net(), tmp_path)


def test_a_model_keeps_its_dtype_device_and_parameters(tmp_path, device):
    model, other = sparse.sparsify(Net()), Net().to(device, torch.bfloat16)
    before = dict(other.named_parameters())
    sparse.save(model, tmp_path)
    sparse.load(other, tmp_path)
    assert all(before[name] is parameter for name, parameter in other.named_parameters())
    assert same(other(), model.to(device, torch.bfloat16)())


def test_a_single_layer(tmp_path):
    layer, x = sparse.sparsify(nn.Linear(8, 3)), torch.randn(8)
    sparse.save(layer, tmp_path)
    assert same(sparse.load(nn.Linear(8, 3), tmp_path)(x), layer(x))


def test_the_file_holds_the_public_layout(saved):
    with safetensors.safe_open(saved, "pt") as file:
        assert file.metadata()["ridgeline_format_version"] == "1"
        keys = set(file.keys())
    layer = {key.removeprefix("body.0.") for key in keys if key.startswith("body.0.")}
    assert layer == {"compressed", "bitmask", "shape", "weight_scale", "bias"}
    assert len(keys & {"head.weight", "embedding.weight"}) == 1
    assert not any("packed" in key for key in keys)


def test_views_of_one_buffer(tmp_path):
    def pair(flat):
        return nn.ParameterList([flat[:6].view(2, 3).T, flat[4:], flat[:4]])

    model = pair(torch.arange(8.0))
    sparse.save(model, tmp_path)
    assert all(map(same, sparse.load(pair(torch.zeros(8)), tmp_path), model))


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    def run_out_of_space(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(safetensors.torch, "save_file", run_out_of_space)
    with pytest.raises(OSError, match="No space"):
        sparse.save(Net(), saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_saving_keeps_links_and_permissions(saved):
    ordinary, link = saved.with_name("ordinary"), saved.with_name("link")
    ordinary.touch()
    assert saved.stat().st_mode == ordinary.stat().st_mode
    saved.chmod(0o640)
    link.symlink_to(saved)
    sparse.save(Net(), link)
    assert link.is_symlink()
    assert saved.stat().st_mode & 0o777 == 0o640
    assert "body.0.weight" in safetensors.torch.load_file(saved)


def test_missing_files_and_values(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        sparse.save(Net(), tmp_path / "nowhere" / "net.safetensors")
    with pytest.raises(FileNotFoundError, match=r"sparse\.safetensors"):
        sparse.load(Net(), tmp_path)
    with pytest.raises(ValueError, match="on the meta device"):
        sparse.save(Net().to("meta"), tmp_path)


def assert_refused(path, cause, model=None):
    model = Net() if model is None else model
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=cause) as error:
        sparse.load(model, path)
    assert os.fspath(path) in str(error.value)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_every_truncation_is_refused(saved):
    whole = saved.read_bytes()
    for length in [*range(0, len(whole), 37), len(whole) - 1]:
        saved.write_bytes(whole[:length])
        assert_refused(saved, "truncated")


@pytest.mark.parametrize("stated", [None, 2**62])
def test_sizes_in_the_header_are_not_believed(saved, stated):
    entry = {"dtype": "I8", "shape": [2**25, 2**25], "data_offsets": [0, 2**50]}
    header = json.dumps({"body.0.compressed": entry}).encode()
    saved.write_bytes(struct.pack("<Q", stated or len(header)) + header)
    assert_refused(saved, "damaged")


def rewrite(path, change, metadata=None):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() | (metadata or {})
    tensors = safetensors.torch.load(path.read_bytes()) | change
    safetensors.torch.save_file({k: v for k, v in tensors.items() if v is not None}, path, metadata)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"body.2.shape": torch.tensor([[2**40], [2**40]])}, r"body.2.shape must hold \(12, 8\)"),
        ({"body.2.compressed": torch.zeros(2**40, 0)}, "body.2.compressed must have the shape"),
        ({"body.2.compressed": torch.zeros(12, 4).double()}, "body.2.compressed.*float64"),
        ({"body.2.bitmask": torch.full((12, 1), 0x37, dtype=torch.uint8)}, "body.2.bitmask.*row 0"),
        ({"body.2.bitmask": torch.ones(12, 1)}, "body.2.bitmask must be uint8"),
        ({"body.2.bitmask": None}, "body.2.bitmask is missing"),
        ({"body.2.weight_scale": None}, "body.2.weight_scale is missing"),
        ({"body.2.weight_scale": torch.ones(12, 2)}, "body.2.weight_scale must have the shape"),
        ({"body.2.weight_scale": torch.ones(12, 1) / 0}, "must hold finite"),
        ({"body.2.weight_zero_point": torch.ones(12, 1).char()}, "must be zero"),
        ({"body.2.weight": torch.ones(12, 8)}, "the model has no body.2.weight"),
        ({"body.0.bias": None}, "the file has no body.0.bias"),
        ({"body.1.running_var": torch.ones(9)}, r"running_var is \(9,\)"),
        ({"body.1.weight": torch.ones(8).char()}, "body.1.weight is .* torch.int8"),
        ({"more.bitmask": torch.ones(1), "more.shape": torch.ones(1)}, "no layer 'more'"),
        ({"body.1.bitmask": torch.ones(1), "body.1.shape": torch.ones(1)}, "a BatchNorm1d"),
    ],
)
def test_an_inconsistent_file_is_refused(saved, change, cause):
    rewrite(saved, change)
    assert_refused(saved, cause)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"ridgeline_format_version": "2"}, "format version is 2.*Upgrade"),
        ({"ridgeline_aliases": "[1"}, "must map names"),
        ({"ridgeline_aliases": "[" * 100_000}, "must map names"),
        ({"ridgeline_aliases": '{"a": "b"}'}, "must map names"),
    ],
)
def test_bad_metadata_is_refused(saved, metadata, cause):
    rewrite(saved, {}, metadata)
    assert_refused(saved, cause)


@pytest.mark.parametrize("key", ["body.0.bias", "body.0.weight_scale", "body.0.weight_zero_point"])
def test_a_dtype_that_cannot_be_cast_is_refused(saved, key):
    rewrite(saved, {key: torch.zeros(8, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)})
    assert_refused(saved, f"{key} is torch.float4_e2m1fn_x2, which cannot be cast")


def test_a_zero_point_of_minus_zero_is_zero(saved):
    expected = sparse.load(Net(), saved).eval()()
    rewrite(saved, {"body.0.weight_zero_point": -torch.zeros(8)})
    assert same(sparse.load(Net(), saved).eval()(), expected)


def test_a_meta_model_is_never_left_without_values(saved):
    rewrite(saved, {"ridgeline_buffer:offsets": None})
    with pytest.raises(ValueError, match=r"off the meta device.*offsets"):
        sparse.load(Net().to("meta"), saved)


def test_shards(saved):
    tensors, folder = safetensors.torch.load_file(saved), saved.parent
    homes = {key: f"part-{i % 2}.safetensors" for i, key in enumerate(tensors)}
    for home in set(homes.values()):
        part = {key: tensor for key, tensor in tensors.items() if homes[key] == home}
        safetensors.torch.save_file(part, folder / home)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": homes}))
    assert same(sparse.load(Net(), folder)(), sparse.load(Net(), saved)())
    for text in ("{", "{}", json.dumps({"weight_map": {"a": "../elsewhere.safetensors"}})):
        index.write_text(text)
        assert_refused(folder, "names files in its folder")


def sample_weight(rows, columns):
    """What each stored sample holds."""
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    masks = torch.tensor([3, 5, 6, 9, 10, 12, 1, 0])[(row + column // 4 * 3) % 8]
    return ((row * 5 + column * 3) % 15 - 7) / 8 * (masks >> column % 4 & 1)


def sample_model():
    return nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 3))


def assert_is_the_sample(model, dtypes):
    for layer, dtype in zip(model[::2], dtypes, strict=True):
        scale = 1 if layer.weight_scale is None else layer.weight_scale
        assert layer.weight.dtype == dtype
        assert same(layer.weight.to_dense().float() * scale, sample_weight(*layer.weight.shape))
        assert same(layer.bias.float(), torch.arange(layer.out_features) / 4 - 1)


@pytest.mark.parametrize(
    ("name", "dtype"), [("bfloat16", torch.bfloat16), ("int8", torch.int8), ("float8", FLOAT8)]
)
def test_files_that_compressed_tensors_0_14_wrote(name, dtype):
    path = SAMPLES / f"compressed-tensors-{name}.safetensors"
    assert_is_the_sample(sparse.load(sample_model().bfloat16(), path), [dtype] * 2)


def test_a_checkpoint_of_format_1():
    model = sample_model().to("meta")
    model[1].register_buffer("unsaved", torch.empty(2, device="meta"), persistent=False)
    model[1].register_buffer("alias", torch.empty(8, device="meta"))
    sparse.load(model, SAMPLES / "checkpoint-1.safetensors")
    assert_is_the_sample(model, [torch.float16, torch.int8])
    assert model[1].unsaved.tolist() == [1, 2]
    assert same(model[1].alias, model[0].bias)


def test_a_state_dict_and_a_pickled_weight_of_format_1():
    stored = torch.load(SAMPLES / "pickles-1.pt", weights_only=True)
    model = sample_model()
    model[0], model[2] = SparseLinear(12, 8).half(), SparseLinear(8, 3, dtype=torch.int8)
    model.load_state_dict(stored["state_dict"])
    assert_is_the_sample(model, [torch.float16, torch.int8])
    assert same(stored["weight"].to_dense(), sample_weight(8, 12).to(FLOAT8))
