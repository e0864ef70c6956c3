"""Numbers and names a program's modules. It keeps none alive, and changes none."""

import dataclasses
import gc
import importlib
import itertools
import weakref
from types import FrameType
from typing import Any

from ridgeline._profiler import pytorch

NO_LAYER = 0
# Their modules without parameters or children are losses, activations and transforms.
_LIBRARIES = ("torch", "torchaudio", "torchvision")


@dataclasses.dataclass
class Layer:
    model: str
    name: str
    kind: str
    module: weakref.ref[Any]
    is_model: bool = False
    """Whether its return may end a step."""
    replaceable: str | None = None
    """What to call it, if `accelerate` would take it."""


def _has_parts(module: Any) -> bool:
    return any(True for _ in itertools.chain(module.children(), module.parameters()))


def _joined(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer and inner else outer or inner


def _replaceable_name(module: Any) -> str | None:
    kind = type(module)
    if kind.__name__.endswith("WeightNorm"):
        return "weight norm" if kind.__module__.startswith("torch.") else None
    if "Norm" not in "".join(base.__name__ for base in kind.__mro__):
        return None
    try:
        model = importlib.import_module("ridgeline._accelerate.model")
    except ImportError:  # built without PyTorch, or this one is too old
        return None
    return kind.__name__ if model.would_take(module) else None


def _is_in_a_modules_method(frame: FrameType | None) -> bool:
    """Such as `generate` or `training_step`. It may err towards yes."""
    while frame is not None:
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and frame.f_globals.get("__name__") != pytorch.MODULE:
            kind = frame.f_globals.get(code.co_qualname.partition(".")[0])
            if not isinstance(kind, type) or issubclass(kind, pytorch.module_class()):
                return True
        frame = frame.f_back
    return False


def _outermost_owner(module: Any) -> Any:
    """By a look at every object: reading a running method's `self` would keep its tensors alive."""
    base = pytorch.module_class()
    parents = {
        id(child): each
        for each in gc.get_objects()
        if issubclass(type(each), base)
        for child in pytorch.children(each)
    }
    while id(module) in parents:
        module = parents.pop(id(module))
    return module


class Layers:
    def __init__(self) -> None:
        self.by_number: dict[int, Layer] = {}
        self.has_lazy = False
        """Whether one was met that changes its class in its first call."""
        self._by_name: dict[tuple[str, str, str], int] = {}
        self._by_address: dict[int, int] = {}
        self._models: dict[str, weakref.ref[Any]] = {}

    def identify(self, module: Any, outer: int, frame: FrameType) -> tuple[int, bool]:
        """The number of a module that is about to run inside `outer`, and whether it is a model."""
        if self._find(module) == NO_LAYER and not pytorch.is_compiling():
            self._learn(module, self.by_number.get(outer), frame)
        if (number := self._find(module)) == NO_LAYER:
            return NO_LAYER, False
        layer = self.by_number[number]
        layer.kind, layer.replaceable = type(module).__name__, _replaceable_name(module)
        self.has_lazy |= layer.kind.startswith("Lazy")
        library = type(module).__module__.partition(".")[0]
        is_module = isinstance(module, pytorch.module_class())
        layer.is_model = is_module and (library not in _LIBRARIES or _has_parts(module))
        return number, layer.is_model

    def _find(self, module: Any) -> int:
        number = self._by_address.get(id(module), NO_LAYER)
        return number if number and self.by_number[number].module() is module else NO_LAYER

    def _learn(self, module: Any, outer: Layer | None, frame: FrameType) -> None:
        if not isinstance(module, pytorch.module_class()):  # weight norm's hook
            if outer is not None:
                self._add(module, outer.model, _joined(outer.name, module.name))
            return
        if outer is not None and (parent := outer.module()) is not None:
            for name, child in parent.named_modules():  # it may have gained some
                if self._find(child) == NO_LAYER:
                    self._add(child, outer.model, _joined(outer.name, name))
            if self._find(module) != NO_LAYER or not _has_parts(module):
                return
        earlier = self._models.get(type(module).__name__)
        is_rebuilt = earlier is not None and earlier() is None
        may_be_a_part = not is_rebuilt and _is_in_a_modules_method(frame)
        self._add_model(_outermost_owner(module) if may_be_a_part else module)

    def _add_model(self, root: Any) -> None:
        inside = {id(module) for module in root.modules()}
        # A model that was called by itself before is now a part of this one.
        absorbed = [label for label, model in self._models.items() if id(model()) in inside]
        for label in absorbed:
            del self._models[label]
        kind = type(root).__name__
        labels = (f"{kind} {n}" if n > 1 else kind for n in itertools.count(1))
        # One that is built again in every step keeps its rows.
        label = next(
            each for each in labels if each not in self._models or self._models[each]() is None
        )
        self._models[label] = weakref.ref(root)
        for name, module in root.named_modules():
            if (number := self._find(module)) == NO_LAYER:
                self._add(module, label, name)
            elif (layer := self.by_number[number]).model in absorbed:
                self._by_name.pop((layer.model, layer.name, layer.kind), None)
                layer.model, layer.name = label, name
                self._by_name[label, name, layer.kind] = number

    def _add(self, module: Any, model: str, name: str) -> None:
        key = model, name, type(module).__name__
        number = self._by_name.setdefault(key, len(self.by_number) + 1)
        self.by_number[number] = Layer(*key, weakref.ref(module))
        if len(self._by_address) > 2 * len(self.by_number):
            self._by_address = {id(each.module()): n for n, each in self.by_number.items()}
        self._by_address[id(module)] = number
