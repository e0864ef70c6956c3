"""Which of a model's layers can become sparse, and the swap."""

import ast
import collections
import functools
import inspect
import re
import textwrap
from typing import Any

from torch import Tensor, nn

from ridgeline._sparse import pattern
from ridgeline._sparse.layer import SparseLinear, dense_matrix, dense_types
from ridgeline._sparse.ops import FLOATS
from ridgeline._torch import internals
from ridgeline._torch.models import is_replaced

_HEAD_NAMES = {"classifier", "fc", "head", "heads", "lm_head", "qa_outputs", "score"}
_PRODUCTS = {"addmm", "baddbmm", "bmm", "einsum", "matmul", "mm"}


def has_hooks(layer: nn.Module) -> bool:
    hooks = (value for key, value in vars(layer).items() if key.endswith("_hooks"))
    return any(hooks) or (is_replaced(layer) and pattern.of(layer) is None)


def why_irreplaceable(layer: nn.Module) -> str | None:
    """What would be lost or go wrong if a SparseLinear took this dense layer's place."""
    if type(layer) not in dense_types():
        return f"a {type(layer).__name__}, not a plain Linear or Conv1D"
    if has_hooks(layer):
        return "has hooks"
    weight: Any = layer.weight
    if type(weight) is not nn.Parameter:
        return "its weight is not a plain parameter"
    if weight.dtype not in FLOATS:
        return f"its weight is {weight.dtype}"
    if dense_matrix(layer).shape[1] % 4:
        return "its input features are no multiple of 4"
    return None


def check_replaceable(layer: nn.Module, name: str) -> None:
    if reason := why_irreplaceable(layer):
        raise ValueError(f"the layer {name!r} cannot be made sparse: {reason}")


def select(model: nn.Module, excluded: set[nn.Module]) -> tuple[list[str], dict[str, str]]:
    """The names of the layers to prune, and of the other linear layers with the reason."""
    layers = {name: m for name, m in model.named_modules() if isinstance(m, dense_types())}
    owners: collections.Counter[Tensor] = collections.Counter(
        parameter for module in model.modules() for parameter in module.parameters(recurse=False)
    )
    heads = _heads(model, layers)
    was_sparse = any(map(pattern.of, layers.values()))

    def why_not(layer: Any) -> str | None:
        if layer in excluded:
            return "excluded"
        if isinstance(layer, SparseLinear):
            return "sparse already"
        if pattern.of(layer) is None and (layer in heads or was_sparse):
            return "the output head" if layer in heads else "dense before densify"
        return why_irreplaceable(layer) or ("its weight is tied" * (owners[layer.weight] > 1))

    reasons = {name: why_not(layer) for name, layer in layers.items()}
    skipped = {name: reason for name, reason in reasons.items() if reason}
    return [name for name in layers if name not in skipped], skipped


def _heads(model: nn.Module, layers: dict[str, nn.Module]) -> set[nn.Module]:
    """Those that transformers names, and a last layer under one of the usual names."""
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    heads = {getter() for getter in getters if callable(getter)}
    last = next(reversed(layers), "")
    parts = last.split(".")
    # Inside a name, "output" is also the end of a block.
    if _HEAD_NAMES.intersection(parts) or "output" in (parts[0], parts[-1]):
        heads.add(layers[last])
    return heads


def multiplied_by_parent(model: nn.Module, name: str) -> bool:
    """Whether its parent's source takes the layer's weight for a product of its own."""
    parent, _, child = name.rpartition(".")
    kinds = type(model.get_submodule(parent)).__mro__
    return any(child in _multiplied_children(kind) for kind in kinds)


@functools.lru_cache(maxsize=256)
def _multiplied_children(kind: type) -> set[str]:
    try:
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind))))
    except (OSError, SyntaxError, TypeError):
        return set()
    operands: list[ast.expr] = []
    for node in nodes:
        match node:
            case ast.BinOp(op=ast.MatMult()):
                operands += [node.left, node.right]
            case ast.Call(func=ast.Attribute(attr=function)) if function in _PRODUCTS:
                operands += node.args
    found = (re.match(r"self\.(\w+)\.weight\b", ast.unparse(operand)) for operand in operands)
    return {each[1] for each in found if each}


class Swapper:
    """Replaces a model's layers. One walk finds them all, since a model can have thousands."""

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model
        """The new layer, once a model that is a single layer has been swapped."""
        self._places: dict[object, list[tuple[nn.Module, str]]] = collections.defaultdict(list)
        for parent in model.modules():
            for name, child in internals.children(parent).items():
                self._places[child].append((parent, name))

    def parents(self, layer: nn.Module) -> list[nn.Module]:
        return [parent for parent, _ in self._places[layer]]

    def swap(self, old: nn.Module, new: nn.Module) -> None:
        """Under every name that `old` has. It is then forgotten, so its weight can be freed."""
        new.training = old.training
        for parent, name in self._places.pop(old, []):
            internals.children(parent)[name] = new
        if self.model is old:
            self.model = new
