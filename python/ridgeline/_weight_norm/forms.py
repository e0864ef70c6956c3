"""Takes over PyTorch's two forms of weight norm, and gives them back.

Both keep their parameters and the objects that PyTorch's removal functions look for. The layer gets
a subclass in which the weight is a property, so it is never stale.
"""

import copyreg
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize
from torch.nn.utils.weight_norm import WeightNorm as TorchHook

from ridgeline._torch import internals, saving
from ridgeline._torch.internals import WeightNormParametrization as TorchParametrization
from ridgeline._torch.models import is_pytorchs, is_replaced
from ridgeline._weight_norm.batching import Source, batched_weight
from ridgeline._weight_norm.route import weights

BUILT = "_ridgeline_built_weight_norm"
"""Marks a layer of `ridgeline.nn.weight_norm`."""

SOURCES = "_ridgeline_sources"
HOLDING = "_ridgeline_held_weights"
"""A layer with this attribute has one forward hook that is Ridgeline's own."""

_SMALL = 1 << 19

_FORMULAS = [
    (kind, name, is_pytorchs(getattr(kind, name), name) and getattr(kind, name).__code__)
    for kind, name in ((TorchHook, "compute_weight"), (TorchParametrization, "forward"))
]


def is_patched() -> bool:
    """Whether PyTorch's own forms may compute something else now."""
    return any(getattr(getattr(k, name), "__code__", None) is not c for k, name, c in _FORMULAS)


def _is_for_pytorch(v: Tensor, g: Tensor) -> bool:
    """On a GPU one small weight costs only host time, and PyTorch's op takes less of that."""
    small = v.is_cuda and v.numel() <= _SMALL and v.dtype == g.dtype and v.is_contiguous()
    if saving.is_plain and internals.is_exporting():
        return True
    # Its kernel takes the root in float32, even for float64.
    return (small and v.dtype != torch.float64 and not is_dynamo_compiling()) or is_patched()


class Parametrization(TorchParametrization):
    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        if _is_for_pytorch(weight_v, weight_g):
            return super().forward(weight_g, weight_v)
        return weights([weight_v], [weight_g], [self.dim], 0.0)[0]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return TorchParametrization, (self.dim,), self.__getstate__()


class Hook(TorchHook):
    def compute_weight(self, module: nn.Module) -> Tensor:
        v, g = getattr(module, self.name + "_v"), getattr(module, self.name + "_g")
        if BUILT not in module.__dict__ and _is_for_pytorch(v, g):
            return super().compute_weight(module)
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
        # A handle's number could be that of another hook in a layer that was just unpickled.
        module.__dict__[internals.FORWARD_HOOKS][HOLDING] = _release
        module.__dict__[internals.ALWAYS_CALLED_HOOKS][HOLDING] = True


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
        source = own[SOURCES].get(name) if SOURCES in own else None
        weight = None
        if source is not None and source.parameters is own[internals.PARAMETERS]:  # no replica
            weight = batched_weight(source)
        return hooks(module)[name].compute_weight(module) if weight is None else weight

    def assign(module: nn.Module, value: Tensor) -> None:
        # Outside a call this has no effect on PyTorch's form either: its hook overwrites the value.
        if name in module.__dict__.get(HOLDING, ()):
            module.__dict__[HOLDING][name] = value

    return property(get, assign)


class _ChainSource(Source):
    """With direct references to all that its property checks, which saves a dozen look-ups."""

    def __init__(self, module: Any, name: str) -> None:
        self.children = internals.children(module)
        self.chains = internals.children(module.parametrizations)
        self.chain = self.chains[name]
        self.steps = internals.children(self.chain)
        watched = (self.chain, self.chain[0])
        self.hooks = [hooks for m in watched for hooks in internals.forward_hooks(m)]
        parameters = internals.parameters(self.chain)
        super().__init__(parameters, "original1", "original0", self.chain[0].dim)


def _parametrized_property(name: str) -> property:
    def get(module: Any) -> Any:
        own = module.__dict__
        source = own[SOURCES].get(name) if SOURCES in own else None
        cache = internals.parametrization_cache()
        if (
            source is not None
            and source.children is own[internals.CHILDREN]  # not in a replica
            and source.chains.get(name) is source.chain
            and len(source.steps) == 1
            and not any(source.hooks)
            and cache is None
            and (weight := batched_weight(source)) is not None
        ):
            return weight
        if name not in module.parametrizations:  # the property is there for another layer
            return own[name] if name in own else nn.Module.__getattr__(module, name)
        if cache is None:
            return module.parametrizations[name]()
        key = (id(module), name)
        if cache.get(key) is None:
            cache[key] = module.parametrizations[name]()
        return cache[key]

    def assign(module: Any, value: Tensor) -> None:
        if name in module.parametrizations:
            module.parametrizations[name].right_inverse(value)
        else:
            module.__dict__[name] = value

    def delete(module: Any) -> None:
        del module.__dict__[name]

    return property(get, assign, delete)


class _Generated(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        """PEFT builds its adapters from `type(layer)`, and they have no weight norm."""
        return cls.__bases__[0](*args, **kwargs)


class _SharedByLayers(_Generated):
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
    found = internals.forward_hooks(module)[0].values()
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


def _keys_of(hooks: dict[Any, Any], name: str) -> list[Any]:
    functions = {key: getattr(hook, "hook", hook) for key, hook in hooks.items()}
    return [key for key, hook in functions.items() if getattr(hook, "__name__", "") == name]


def _drop(state: dict[str, Any], tables: tuple[str, ...], name: str) -> None:
    for key in _keys_of(state[tables[0]], name):
        for table in tables:
            del state[table][key]


def drop_loaders(state: dict[str, Any]) -> None:
    """PyTorch's hooks for old checkpoints cannot be pickled, and outlive their weight norm."""
    for name in (internals.WEIGHT_NORM_LOAD_HOOK, _accept_other_keys.__name__):
        _drop(state, (internals.LOAD_HOOKS,), name)


def _drop_ours(state: dict[str, Any]) -> None:
    state.pop(SOURCES, None)
    if state.pop(HOLDING, None) is not None:
        _drop(state, (internals.FORWARD_HOOKS, internals.ALWAYS_CALLED_HOOKS), _release.__name__)


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """The state is that of PyTorch's form, which `_set_state` takes over again."""
    base: Any = type(module).__bases__[0]
    with torch.no_grad():  # a recurrent layer puts its weights in its state
        state = base.__getstate__(module)
    if isinstance(state, dict):
        tables = (internals.FORWARD_HOOKS, internals.ALWAYS_CALLED_HOOKS, internals.LOAD_HOOKS)
        state = state | {t: state[t].copy() for t in (*tables, internals.FORWARD_PRE_HOOKS)}
        drop_loaders(state)
        _drop_ours(state)
        for key, hook in state[internals.FORWARD_PRE_HOOKS].items():
            if type(hook) is Hook:
                state[internals.FORWARD_PRE_HOOKS][key] = TorchHook(hook.name, hook.dim)
    hooked = () if parametrize.is_parametrized(module) else tuple(sources(module))
    parametrized = tuple(internals.children(module).get("parametrizations") or ())
    if saving.is_plain and hooked and isinstance(state, dict) and BUILT not in state:
        with torch.no_grad():
            state |= {name: getattr(module, name) for name in hooked}
        return copyreg._reconstructor, (base, object, None), state  # type: ignore[attr-defined]
    return _new, (base, hooked, parametrized), state


# By the `id` of the base, so that a class which the user drops is not kept alive.
_classes: weakref.WeakValueDictionary[Any, type] = weakref.WeakValueDictionary()


def _class_for(base: Any, hooked: tuple[str, ...], parametrized: tuple[str, ...]) -> type:
    if (found := _classes.get((id(base), hooked, parametrized))) is not None:
        return found

    def set_state(module: nn.Module, state: Any) -> None:
        base.__setstate__(module, state)
        take_over(module)

    def load(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        _accept_other_keys(module, *args)
        getattr(base, internals.LOAD)(module, *args, **kwargs)

    members: dict[str, Any] = {name: _hooked_property(name) for name in hooked}
    members |= {name: _parametrized_property(name) for name in parametrized}
    members |= {"__reduce_ex__": _reduce, "__setstate__": set_state, internals.LOAD: load}
    if not parametrized:
        members["register_forward_pre_hook"] = _register_forward_pre_hook
    ours = _SharedByLayers if parametrized else _Generated
    metaclass = type(base) if issubclass(type(base), ours) else type("Meta", (ours, type(base)), {})
    name = "Parametrized" * bool(parametrized) + base.__name__
    made = metaclass(name, (base,), members | {"__module__": __name__})
    _classes[id(base), hooked, parametrized] = made
    return made


def _accept_other_keys(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Renames the keys of a checkpoint that was saved in the other form."""
    for name in names(module):
        for suffix, original in (("g", "original0"), ("v", "original1")):
            keys = [f"{prefix}{name}_{suffix}", f"{prefix}parametrizations.{name}.{original}"]
            ours, theirs = keys if name in hooks(module) else reversed(keys)
            if theirs in state and ours not in state:
                state[ours] = state.pop(theirs)


def _has_our_class(module: nn.Module) -> bool:
    return vars(type(module)).get("__reduce_ex__") is _reduce


def _base_of(module: nn.Module) -> type:
    generated = _has_our_class(module) or parametrize.is_parametrized(module)
    return type(module).__bases__[0] if generated else type(module)


def take_over(module: nn.Module) -> None:
    new = [n for n in names(module) if obstacle(module, n) is None and n not in sources(module)]
    if not new:
        return
    own = vars(module)
    own[SOURCES] = sources(module)
    for name in new:
        if hook := hooks(module).get(name):
            hook.__class__ = Hook
            own.pop(name, None)
            own[SOURCES][name] = Source(
                internals.parameters(module), f"{name}_v", f"{name}_g", hook.dim
            )
        else:
            chains(module)[name][0].__class__ = Parametrization
            own[SOURCES][name] = _ChainSource(module, name)

    if parametrize.is_parametrized(module):
        module.__class__ = _class_for(_base_of(module), (), tuple(module.parametrizations))  # type: ignore[arg-type]
        return
    module.__class__ = _class_for(_base_of(module), tuple(own[SOURCES]), ())
    stock = is_pytorchs(type(module).forward, "forward") and not is_replaced(module)
    if len(internals.forward_hooks(module)[0]) > 1 or not stock:
        _start_holding(module)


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
    _drop_ours(vars(module))
    if not (_has_our_class(module) and parametrize.is_parametrized(module)):
        return
    module.__class__ = _base_of(module)
    internals.give_parametrized_class(module)
    loaders = vars(module)[internals.LOAD_HOOKS]
    # A copy has lost PyTorch's hook for old checkpoints.
    if chains(module) and not _keys_of(loaders, internals.WEIGHT_NORM_LOAD_HOOK):
        _drop(vars(module), (internals.LOAD_HOOKS,), _accept_other_keys.__name__)
        module.register_load_state_dict_pre_hook(_accept_other_keys)


def give_back(module: nn.Module) -> None:
    for name in sources(module):
        _give_back(module, name)
    _forget(module)


def each_weight(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """The full name, the layer and the name in it of every normalised weight."""
    for prefix, module in list(model.named_modules()):
        for name in names(module):
            yield f"{prefix}.{name}".lstrip("."), module, name
