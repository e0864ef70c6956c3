"""Takes over PyTorch's two forms of weight norm, and gives them back.

Both keep their parameters and the objects that PyTorch's removal functions look for. The layer gets
a subclass in which the weight is a property, so it is never stale.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _WeightNorm as TorchParametrization
from torch.nn.utils.weight_norm import WeightNorm as TorchHook

from ridgeline._weight_norm.batching import HOLDING, Source, batched_weight
from ridgeline._weight_norm.route import weights

SOURCES = "_ridgeline_sources"
_PROPERTIES = "_ridgeline_properties"


class Parametrization(TorchParametrization):
    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return weights([weight_v], [weight_g], [self.dim], 0.0)[0]


class Hook(TorchHook):
    def compute_weight(self, module: nn.Module) -> Tensor:
        v, g = getattr(module, self.name + "_v"), getattr(module, self.name + "_g")
        return weights([v], [g], [self.dim], 0.0)[0]

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        # Other hooks or a custom forward may edit the weight, so it must stay put during the call.
        if HOLDING in module.__dict__:
            # Always a new dict, since DataParallel's replicas start out sharing one.
            held = {name: w for name, w in module.__dict__[HOLDING].items() if name != self.name}
            module.__dict__[HOLDING] = held
            held[self.name] = getattr(module, self.name)

    def remove(self, module: nn.Module) -> None:
        _give_back(module, self.name)
        self.remove(module)


def _start_holding(module: nn.Module) -> None:
    if HOLDING not in module.__dict__:
        module.__dict__[HOLDING] = {}
        module.register_forward_hook(_release, always_call=True)


def _register_forward_pre_hook(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    _start_holding(module)
    return nn.Module.register_forward_pre_hook(module, *args, **kwargs)


def _release(module: nn.Module, inputs: Any, output: Any) -> None:
    module.__dict__[HOLDING] = {}


def _hooked_property(name: str) -> property:
    def get(module: nn.Module) -> Tensor:
        own = module.__dict__
        if HOLDING in own and name in own[HOLDING]:
            return own[HOLDING][name]
        source = own[SOURCES][name]
        weight = batched_weight(source) if source.parameters is own["_parameters"] else None
        return hooks(module)[name].compute_weight(module) if weight is None else weight

    def assign(module: nn.Module, value: Tensor) -> None:
        # Outside a call this has no effect on PyTorch's form either: its hook overwrites the value.
        if name in module.__dict__.get(HOLDING, ()):
            module.__dict__[HOLDING][name] = value

    return property(get, assign)


class _ChainSource(Source):
    """With direct references to all that its property checks, which saves a dozen look-ups."""

    __slots__ = ("chain", "chains", "children", "hooks", "steps")

    def __init__(self, module: Any, name: str) -> None:
        self.children = module._modules
        self.chains = module.parametrizations._modules
        self.chain = self.chains[name]
        self.steps = self.chain._modules
        watched = (self.chain, self.chain[0])
        self.hooks = [hooks for m in watched for hooks in (m._forward_pre_hooks, m._forward_hooks)]
        super().__init__(self.chain._parameters, "original1", "original0", self.chain[0].dim)


def _parametrized_property(name: str) -> property:
    def get(module: Any) -> Any:
        own = module.__dict__
        source = own[SOURCES].get(name)
        if (
            source is not None
            and source.children is own["_modules"]  # not in a replica
            and source.chains.get(name) is source.chain
            and len(source.steps) == 1
            and not any(source.hooks)
            and not parametrize._cache_enabled
            and (weight := batched_weight(source)) is not None
        ):
            return weight
        if name not in module.parametrizations:  # the property is there for another layer
            return own[name] if name in own else nn.Module.__getattr__(module, name)
        if not parametrize._cache_enabled:
            return module.parametrizations[name]()
        key = (id(module), name)
        if parametrize._cache.get(key) is None:
            parametrize._cache[key] = module.parametrizations[name]()
        return parametrize._cache[key]

    def assign(module: Any, value: Tensor) -> None:
        if name in module.parametrizations:
            module.parametrizations[name].right_inverse(value)
        else:
            module.__dict__[name] = value

    def delete(module: Any) -> None:
        del module.__dict__[name]

    return property(get, assign, delete)


class _SharedByLayers(type):
    """PyTorch gives each parametrized layer a class, and edits it as parametrizations come and go.

    That defeats the interpreter's caches, and a removal breaks the layer's copies. Ours is shared,
    so those edits must suit every layer.
    """

    def __setattr__(cls, name: str, value: Any) -> None:
        if getattr(getattr(value, "fget", None), "__name__", "") == "get_parametrized":
            value = _parametrized_property(name)
        super().__setattr__(name, value)

    def __delattr__(cls, name: str) -> None:
        if not isinstance(vars(cls).get(name), property):
            super().__delattr__(name)


def hooks(module: nn.Module) -> dict[str, TorchHook]:
    found = module._forward_pre_hooks.values()
    return {hook.name: hook for hook in found if isinstance(hook, TorchHook)}


def chains(module: nn.Module) -> dict[str, Any]:
    """The lists of parametrizations that start with a weight norm."""
    if not parametrize.is_parametrized(module):
        return {}
    found: Any = module.parametrizations
    return {name: c for name, c in found.items() if isinstance(c[0], TorchParametrization)}


def names(module: nn.Module) -> list[str]:
    return [*hooks(module), *chains(module)]


def sources(module: nn.Module) -> dict[str, Source]:
    """Of the weights that have been taken over, and not removed since."""
    ours = {name for name, hook in hooks(module).items() if isinstance(hook, Hook)}
    ours |= {
        name for name, chain in chains(module).items() if isinstance(chain[0], Parametrization)
    }
    return {name: s for name, s in vars(module).get(SOURCES, {}).items() if name in ours}


def obstacle(module: nn.Module, name: str) -> str | None:
    """Why this weight cannot be taken over."""
    v = getattr(module, f"{name}_v") if name in hooks(module) else chains(module)[name].original1
    if v.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        return f"it is {v.dtype}"
    if name in hooks(module):
        if parametrize.is_parametrized(module):
            return "the layer has parametrizations as well as the hook"
        return None if type(hooks(module)[name]) in (TorchHook, Hook) else "its hook is a subclass"
    if hooks(module):
        return "the layer has parametrizations as well as the hook"
    stock = type(chains(module)[name][0]) in (TorchParametrization, Parametrization)
    return None if stock else "its parametrization is a subclass"


def _new(base: type, hooked: tuple[str, ...], parametrized: tuple[str, ...]) -> nn.Module:
    """Pickles name this function, so it must keep its name and place."""
    return object.__new__(_class_for(base, hooked, parametrized))


def _torch_loaders(loaders: dict[int, Any]) -> list[int]:
    names = {key: getattr(loader, "__name__", "") for key, loader in loaders.items()}
    return [key for key, name in names.items() if name == "_weight_norm_compat_hook"]


def drop_torch_loaders(loaders: dict[int, Any]) -> None:
    """PyTorch's hooks for old checkpoints cannot be pickled, and outlive their weight norm."""
    for key in _torch_loaders(loaders):
        del loaders[key]


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    base = type(module).__bases__[0]
    state = base.__getstate__(module)  # type: ignore[call-arg]
    if isinstance(state, dict):
        loaders = copy.copy(state["_load_state_dict_pre_hooks"])
        drop_torch_loaders(loaders)  # `_accept_other_keys` does their job
        state = state | {"_load_state_dict_pre_hooks": loaders}
    hooked = () if parametrize.is_parametrized(module) else tuple(sources(module))
    parametrized: Any = module._modules.get("parametrizations") or ()
    return _new, (base, hooked, tuple(parametrized)), state


@functools.cache
def _class_for(base: type, hooked: tuple[str, ...], parametrized: tuple[str, ...]) -> type:
    members: dict[str, Any] = {name: _hooked_property(name) for name in hooked}
    members |= {name: _parametrized_property(name) for name in parametrized}
    members |= {"__reduce_ex__": _reduce, "__module__": __name__, _PROPERTIES: True}
    if not parametrized:
        members["register_forward_pre_hook"] = _register_forward_pre_hook
        return type(base)(base.__name__, (base,), members)
    metaclass = type("SharedByLayers", (_SharedByLayers, type(base)), {})
    return metaclass(f"Parametrized{base.__name__}", (base,), members)


def _accept_other_keys(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Renames the keys of a checkpoint that was saved in the other form."""
    for name in names(module):
        for suffix, original in (("g", "original0"), ("v", "original1")):
            keys = [f"{prefix}{name}_{suffix}", f"{prefix}parametrizations.{name}.{original}"]
            ours, theirs = keys if name in hooks(module) else reversed(keys)
            if theirs in state and ours not in state:
                state[ours] = state.pop(theirs)


def _base_of(module: nn.Module) -> type:
    generated = _PROPERTIES in vars(type(module)) or parametrize.is_parametrized(module)
    return type(module).__bases__[0] if generated else type(module)


def take_over(module: nn.Module) -> None:
    new = [n for n in names(module) if obstacle(module, n) is None and n not in sources(module)]
    if not new:
        return
    own = vars(module)
    if not _hook_keys(module._load_state_dict_pre_hooks, _accept_other_keys):
        module.register_load_state_dict_pre_hook(_accept_other_keys)
    own[SOURCES] = sources(module)
    for name in new:
        if hook := hooks(module).get(name):
            hook.__class__ = Hook
            own.pop(name, None)
            own[SOURCES][name] = Source(module._parameters, f"{name}_v", f"{name}_g", hook.dim)
        else:
            chains(module)[name][0].__class__ = Parametrization
            own[SOURCES][name] = _ChainSource(module, name)

    if parametrize.is_parametrized(module):
        module.__class__ = _class_for(_base_of(module), (), tuple(module.parametrizations))  # type: ignore[arg-type]
        return
    module.__class__ = _class_for(_base_of(module), tuple(own[SOURCES]), ())
    stock = type(module).forward.__module__.startswith("torch.nn.") and "forward" not in own
    if len(module._forward_pre_hooks) > 1 or not stock:
        _start_holding(module)


def _hook_keys(registered: dict[int, Any], function: Any) -> list[int]:
    return [key for key, hook in registered.items() if getattr(hook, "hook", hook) is function]


def _give_back(module: nn.Module, name: str) -> None:
    own = vars(module)
    del own[SOURCES][name]
    if hook := hooks(module).get(name):
        hook.__class__ = TorchHook
        # PyTorch may since have derived a parametrized class from ours.
        outer = type(module) if parametrize.is_parametrized(module) else None
        kind = (outer.__bases__[0] if outer else type(module)).__bases__[0]
        kind = _class_for(kind, tuple(own[SOURCES]), ()) if own[SOURCES] else kind
        module.__class__ = type(outer.__name__, (kind,), dict(vars(outer))) if outer else kind
        setattr(module, name, hook.compute_weight(module).detach())
    else:
        chains(module)[name][0].__class__ = TorchParametrization
    if not sources(module):
        _forget(module)


def _forget(module: nn.Module) -> None:
    vars(module).pop(SOURCES, None)
    vars(module).pop(HOLDING, None)
    loaders = module._load_state_dict_pre_hooks
    if _torch_loaders(loaders) or not chains(module):  # a copy has only ours, and keeps it
        for key in _hook_keys(loaders, _accept_other_keys):
            del loaders[key]
    for key in _hook_keys(module._forward_hooks, _release):
        del module._forward_hooks[key], module._forward_hooks_always_called[key]
    if _PROPERTIES in vars(type(module)) and parametrize.is_parametrized(module):
        module.__class__ = _base_of(module)
        parametrize._inject_new_class(module)
        for name in module.parametrizations:  # type: ignore[union-attr]
            parametrize._inject_property(module, name)


def give_back(module: nn.Module) -> None:
    for name in sources(module):
        _give_back(module, name)
    _forget(module)


def each_weight(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """The full name, the layer and the name in it of every normalised weight."""
    for prefix, module in list(model.named_modules()):
        for name in names(module):
            yield f"{prefix}.{name}".lstrip("."), module, name
