"""Today's models give the same results, with their layer, RMS and frozen norms on the kernels."""

import re

import pytest
import torch
from modern_models import ZOO
from torch.utils._pytree import tree_leaves, tree_map_only

import ridgeline
from model_checks import ran_on_kernels

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore")]
transformers = pytest.importorskip("transformers")


def step(model, args, kwargs):
    torch.manual_seed(1)
    outputs = [leaf for leaf in tree_leaves(model(*args, **kwargs)) if torch.is_tensor(leaf)]
    loss = sum(output.sin().sum() for output in outputs if output.requires_grad)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return outputs, torch.autograd.grad(loss, trained, materialize_grads=True)


def distance(found, expected):
    found, expected = (
        torch.cat([t.flatten().double() for t in each]) for each in (found, expected)
    )
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("name", ZOO)
def test_outputs_gradients_and_the_norms_taken(device, name):
    """In float32, since several cast to it inside."""
    model, *inputs = ZOO[name]()
    with torch.no_grad():  # a zero or a one would hide a fault
        for parameter in (p for p in model.parameters() if p.squeeze().dim() == 1):
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    if name == "hunyuan_vae":  # in float32 it is itself 1e-5 from the exact result
        model, inputs = model.double(), tree_map_only(torch.Tensor, torch.Tensor.double, inputs)
    inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), inputs)
    expected = step(model.to(device), *inputs)
    found = step(ridgeline.accelerate(model), *inputs)
    assert [t.dtype for t in found[0]] == [t.dtype for t in expected[0]]
    assert distance(found[0], expected[0]) < 1e-5
    assert distance(found[1], expected[1]) < 1e-4

    lines = ridgeline.explain(model).splitlines()
    for line in (line for line in lines if re.search(r"\s\w*(LayerNorm|RMS|Frozen)\w*: ", line)):
        assert re.search("swapped.*(alone|fused with)", line)
        assert "PyTorch ran it" not in line


def test_pretrained_gpt2_generates_the_same_text(device):
    name = "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(device)
    prompt = transformers.AutoTokenizer.from_pretrained(name)(
        "A mountain ridge is", return_tensors="pt"
    )
    expected = model.generate(**prompt.to(device), max_new_tokens=24)
    assert torch.equal(ridgeline.accelerate(model).generate(**prompt, max_new_tokens=24), expected)
    assert ran_on_kernels(model) == (25, 25)


@pytest.mark.parametrize(
    ("task", "name", "norms"),
    [
        ("ImageClassification", "google/vit-base-patch16-224", 25),
        ("ObjectDetection", "facebook/detr-resnet-50", 53 + 31),
    ],
)
def test_pretrained_vision_models_predict_the_same(device, task, name, norms):
    photographs = pytest.importorskip("sklearn.datasets").load_sample_images().images
    images = (
        torch.stack([torch.tensor(each) for each in photographs]).permute(0, 3, 1, 2) / 127.5 - 1
    )
    images = torch.nn.functional.interpolate(images, (224, 224), mode="area").to(device)
    model = getattr(transformers, f"AutoModelFor{task}").from_pretrained(name).to(device)
    with torch.no_grad():
        expected = model(images)
        found = ridgeline.accelerate(model)(images)
    assert torch.equal(found.logits.argmax(-1), expected.logits.argmax(-1))
    for key in {"logits", "pred_boxes"} & set(expected):
        assert distance([found[key]], [expected[key]]) < 1e-4
    assert ran_on_kernels(model) == (norms, norms)
