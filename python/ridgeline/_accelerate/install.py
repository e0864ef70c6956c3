"""Puts our methods on a module. They are instance attributes, so its class is untouched."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Collection
from types import FunctionType, MethodType
from typing import Any, NoReturn

from torch import nn
from torch.compiler import is_dynamo_compiling

from ridgeline._accelerate import chain, formulas, norms, outermost, rules, source, stock, weights
from ridgeline._accelerate.rules import Rule
from ridgeline._accelerate.stock import ObstacleError
from ridgeline._graphs.replayer import Replayer
from ridgeline._torch import internals, saving
from ridgeline._torch.models import is_replaced, place_of

_RULE = rules.NO_RULE
_MARKS: dict[str, Callable[[], object]] = {
    formulas.FORMULAS: dict,
    rules.EAGER_ONLY: dict,
    rules.LARGE_ONLY: lambda: rules.LEAST_ELEMENTS,
    outermost.GRAPHS: Replayer,
}
"""Attributes that go with the methods, and what each one starts as."""

# The modules of a class share their functions, for as long as any has them.
_entries: weakref.WeakValueDictionary[tuple[int, str], Any] = weakref.WeakValueDictionary()


def installed_methods(module: nn.Module) -> list[str]:
    """Those that nothing has overwritten since."""
    found = {name: rules.installed_rule(method, module) for name, method in vars(module).items()}
    names = [name for name, rule in found.items() if rule is not None and rule.name == name]
    return names + [internals.CALL] * outermost.is_installed(module)


def copying_obstacle(module: nn.Module) -> str | None:
    """A class's own way of copying could leave our methods bound to the original."""
    kind = type(module)
    if "__getstate__" in vars(kind) and kind.__name__.startswith("Parametrized"):
        kind = kind.__bases__[0]  # PyTorch's own, which is safe
    for name in ("__getstate__", "__reduce__", "__copy__", "__deepcopy__"):
        if (own := getattr(kind, name, None)) is not getattr(nn.Module, name, None):
            return f"{kind.__name__} has its own way of being copied or pickled ({place_of(own)})"
    return None


def _parent_rule(kind: type, name: str) -> Rule:
    stock.call_guards()
    method = inspect.getattr_static(kind, name, None)
    try:
        rule = Rule(rules.PARENT, source.guards_for(method, name), kind, name=name)
        rule.eager, rule.traced = (
            source.recompile(method, name, runtime) for runtime in (chain.EAGER, chain.TRACED)
        )
    except ObstacleError as obstacle:
        where = place_of(inspect.unwrap(method))
        raise ObstacleError(f"{kind.__name__}.{name} {obstacle} ({where})") from None
    rule.takes_sum = source.TAKES_SUM in rule.traced.__code__.co_varnames
    known = rules.MODULES.get(method, rules.NO_RULE)
    if len(source.wrappers(method, name)) > 1:
        rule.role = rules.UNKNOWN  # its decorator must get a real result
    elif known.role == rules.SEQUENCE and kind.__iter__ is known.owner.__iter__:  # type: ignore[attr-defined]
        rule.role, rule.guards = known.role, known.guards
    return rule


def _enter(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if saving.is_plain and internals.is_exporting():
        return getattr(type(self), _RULE.name)(self, *args, **kwargs)
    if not is_dynamo_compiling():
        return chain.EAGER.enter(_RULE, self, args, kwargs)
    if rules.EAGER_ONLY in self.__dict__:  # here, so that a graph break leaves no trace of us
        return getattr(type(self), _RULE.name)(self, *args, **kwargs)
    return chain.enter(_RULE, self, args, kwargs)


def _entry(rule: Rule) -> Any:
    """A copy of `_enter` for this rule, which looks like the method that it stands for."""
    method = getattr(rule.owner, rule.name)
    # The compiler keeps a few versions of each code object, so each class needs its own. And it
    # cannot always follow a method's closure, but it can its globals.
    rule.entry = _enter.__code__.replace(co_qualname=method.__qualname__)
    used = ("__builtins__", "chain", "internals", "is_dynamo_compiling", "rules", "saving")
    scope = {name: globals()[name] for name in used}
    entry = functools.update_wrapper(FunctionType(rule.entry, scope | {"_RULE": rule}), method)
    vars(entry)["ridgeline_rule"] = rule
    with contextlib.suppress(NameError):  # an annotation that is only for the type checker
        vars(entry)["__signature__"] = inspect.signature(method)
    return entry


def method_for(module: nn.Module, name: str = "forward", empty: bool = False) -> Any:
    """Our version of a method. An `empty` module is being unpickled, and has no state to check."""
    if reason := copying_obstacle(module):
        raise ObstacleError(reason)
    kind = type(module)
    if is_replaced(module, name) and rules.installed_rule(vars(module)[name], module) is None:
        where = place_of(getattr(vars(module)[name], "func", vars(module)[name]))
        raise ObstacleError(f"its {name} has been replaced ({where})")
    if norms.is_norm(module) and not empty:
        norms.check_instance(module)
    has_formula = formulas.FORMULAS in vars(module)
    key = (id(kind), formulas.FORMULAS if has_formula else name)
    entry = _entries.get(key)
    if entry is None or not rules.guards_hold(entry.ridgeline_rule.guards, module, name):
        if has_formula:
            rule = formulas.rule_for(kind)
        else:
            rule = norms.rule_for(kind) if norms.is_norm(module) else _parent_rule(kind, name)
        entry = _entries[key] = _entry(rule)
    return entry


def obstacle(module: nn.Module) -> str | None:
    """Why this module's `forward` stays as it is."""
    try:
        method_for(module)
    except ObstacleError as found:
        return str(found)
    except Exception as error:
        where = place_of(getattr(type(module), "forward", None))
        return f"{type(module).__name__}.forward could not be read: {error!r} ({where})"
    return None


def install(module: nn.Module, names: Collection[str], empty: bool = False) -> None:
    """The names are of methods and marks. `internals.CALL` gets `outermost.call`."""
    own = vars(module)
    own |= {mark: start() for mark, start in _MARKS.items() if mark in names}
    for name in (name for name in names if name not in _MARKS):
        # Whatever goes wrong leaves the method as it was. `explain` tries again, to say why.
        with contextlib.suppress(Exception):
            if name != internals.CALL:
                function = method_for(module, name, empty)
                own[name] = MethodType(function, module)
            elif name not in own and copying_obstacle(module) is None:
                own[name] = MethodType(outermost.call, module)
    if not (installed := installed_methods(module)):
        for mark in set(names) & set(_MARKS):
            del own[mark]
        return
    for name, function in _SPECIAL_METHODS.items():
        own.setdefault(name, functools.partial(function, module))
    if norms.is_norm(module) and "forward" in installed:
        own.setdefault("activation", None)
    if (norms.is_norm(module) or formulas.FORMULAS in own) and "forward" in installed:
        own.setdefault(norms.CALLS, set())


def _marks(module: nn.Module) -> list[str]:
    return [mark for mark in _MARKS if mark in vars(module)]


def _our_attributes(module: nn.Module) -> list[str]:
    own = vars(module)
    special = [n for n, f in _SPECIAL_METHODS.items() if getattr(own.get(n), "func", None) is f]
    swapped = norms.is_norm(module) and norms.CALLS in own and not norms.is_built(module)
    swapped = swapped and own.get("activation") is None
    ours = [*installed_methods(module), *special, *["activation"] * swapped]
    return [*ours, *_MARKS, norms.CALLS, weights.PLAN, rules.WAS_HOOKED, rules.WAS_IN_MODE]


def own_state(module: nn.Module, state: dict[str, Any] | None = None) -> dict[str, Any]:
    """The module's `__dict__`, or this state of it, without what was installed."""
    ours = _our_attributes(module)
    entries = (vars(module) if state is None else state).items()
    return {name: value for name, value in entries if name not in ours}


def uninstall(module: nn.Module, only: str | None = None) -> None:
    others = only is not None and set(installed_methods(module)) - {only}
    for name in _our_attributes(module):
        if name == only or not others:
            vars(module).pop(name, None)


def _replicate(module: nn.Module) -> nn.Module:
    replica: nn.Module = getattr(type(module), internals.REPLICATE)(module)
    for name in (*installed_methods(module), *_SPECIAL_METHODS, outermost.GRAPHS):
        vars(replica).pop(name, None)
    install(replica, {*installed_methods(module), *_marks(replica)} - {internals.CALL})
    return replica


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Pickles and copies hold the plain module, and the names of the methods to install."""
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    create, arguments, *rest = reduced
    if rest and isinstance(rest[0], dict):
        rest[0] = own_state(module, rest[0])
    if saving.is_plain:
        return create, arguments, *rest
    return rebuild, (create, arguments, installed_methods(module) + _marks(module)), *rest


def rebuild(create: Callable[..., nn.Module], arguments: Any, names: list[str]) -> nn.Module:
    """Pickles name this function, so it must keep its name and place."""
    module = create(*arguments)
    stock.learn()
    install(module, names, empty=True)
    return module


def refuse_scripting(module: nn.Module) -> NoReturn:
    raise RuntimeError(
        "TorchScript cannot compile Ridgeline's layers: call ridgeline.restore(model) first"
    )


def _prepare_scripting(module: nn.Module) -> nn.Module:
    """Like the compiler, TorchScript gets the plain layer and RMS norms."""
    if saving.is_plain:
        saving.await_next_call(module)
    elif rules.EAGER_ONLY not in vars(module):
        refuse_scripting(module)
    uninstall(module)
    return module


# A plain copy of `__dict__` would leave the methods bound to the original.
_SPECIAL_METHODS: dict[str, Callable[..., Any]] = {
    "__reduce_ex__": _reduce,
    internals.REPLICATE: _replicate,
    "__prepare_scriptable__": _prepare_scripting,
}
