"""Walks a model, and decides which modules to change."""

import functools
import inspect
import warnings
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from ridgeline._accelerate import formulas, norms, outermost, rules, stock, weights
from ridgeline._accelerate.install import copying_obstacle, install, obstacle, uninstall
from ridgeline._accelerate.source import reachable_methods
from ridgeline._torch import internals
from ridgeline._torch.models import Model, check_model, excluded_modules
from ridgeline._weight_norm import forms, layers


def accelerate(
    model: Model,
    *,
    memory_format: torch.memory_format | None = None,
    exclude: Iterable[str] = (),
    graphs: bool = False,
) -> Model:
    """Runs the model's norms on Ridgeline's kernels, and fuses their neighbours where safe.

    Weight norms are taken over too, and computed together. It works in place, and warns if it finds
    nothing to take.

    The model keeps its classes, `state_dict` keys, parameters, hooks and results. `memory_format`
    converts it as `model.to` does. The modules named in `exclude`, as `named_modules` names them,
    are left alone with all that they contain. With `graphs`, a call in evaluation without gradients
    is replayed from a CUDA graph, once its shapes and other arguments have come before.
    """
    check_model("accelerate", model)
    excluded = excluded_modules("accelerate", model, exclude)
    if not isinstance(graphs, bool):
        raise TypeError(f"accelerate: graphs must be True or False, got {graphs!r}")
    if memory_format is not None:
        convert(model, memory_format)
    take(model, excluded)
    has_graphs = set_graphs(model, graphs)
    if not has_graphs and not any(map(is_taken, model.modules())):
        warnings.warn(
            "ridgeline.accelerate found no norm or weight norm that it could take, so the model"
            " is no faster. print(ridgeline.explain(model)) says why.",
            stacklevel=2,
        )
    return model


def take(model: nn.Module, excluded: set[nn.Module]) -> None:
    stock.learn()
    for module in excluded:
        _restore(module)
        vars(module)[rules.EXCLUDED] = True
    modules = [module for module in model.modules() if module not in excluded]
    for module in modules:
        vars(module).pop(rules.EXCLUDED, None)
        if norms.is_norm(module):
            install(module, ["forward"])
        elif formulas.is_candidate(module):
            _take_formula(module)
        forms.take_over(module)
    for module in modules:
        if _may_gain(module):
            _rewrite(module, module)
            for child in filter(_is_padded_convolution, callable_children(module)):
                if child not in excluded and _calls_formula(module):
                    _rewrite(child, module)
    _batch_weights(model)


def set_graphs(model: nn.Module, wanted: bool) -> bool:
    """Returns whether the model, or a part of it, may now be replayed."""
    if rules.EXCLUDED in vars(model):
        return False
    vars(model).pop(outermost.NO_GRAPHS, None)
    if (reason := copying_obstacle(model)) is not None and wanted:  # as DDP's wrapper has
        vars(model)[outermost.NO_GRAPHS] = reason
    if is_container(model) or reason is not None:
        return set_graphs_in_parts(model, wanted)
    if not wanted:
        vars(model).pop(outermost.GRAPHS, None)
        _drop_idle_call(model)
    elif outermost.replayer_of(model) is None:
        install(model, [internals.CALL, outermost.GRAPHS])
    return wanted


def set_graphs_in_parts(model: nn.Module, wanted: bool) -> bool:
    """A single layer launches too little to gain."""
    parts = [part for part in callable_children(model) if internals.children(part)]
    return sum(set_graphs(part, wanted) for part in parts) > 0


def restore(model: Model) -> Model:
    """Undoes `accelerate`, in place. Layers that were built from `ridgeline.nn` stay."""
    check_model("restore", model)
    for module in model.modules():
        _restore(module)
    return model


def fold_weight_norms(model: Model) -> Model:
    """Makes every normalised weight a plain parameter, in place, for inference."""
    check_model("fold_weight_norms", model)
    layers.remove_all(model)
    for module in model.modules():
        if outermost.replayer_of(module) is None:
            uninstall(module, internals.CALL if is_taken(module) or _may_gain(module) else None)
        vars(module).pop(weights.PLAN, None)
    return model


def would_take(norm: nn.Module) -> bool:
    """Whether `accelerate` would put this layer on the kernels, where it is not yet."""
    if norms.is_built(norm) or vars(norm).keys() & {norms.CALLS, rules.EXCLUDED}:
        return False
    if norms.is_norm(norm):
        return obstacle(norm) is None
    return formulas.is_candidate(norm) and formulas.likely_formula(norm).obstacle is None


def is_container(module: nn.Module) -> bool:
    """A list or dict of modules has no `forward`, so its owner calls in."""
    return inspect.getattr_static(type(module), "forward") is nn.Module.forward


def callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in internals.children(module).values():
        if child is not None:
            yield from callable_children(child) if is_container(child) else [child]


def is_taken(module: nn.Module) -> bool:
    return norms.CALLS in vars(module) or bool(forms.sources(module))


def _take_formula(module: nn.Module) -> None:
    if (formula := formulas.likely_formula(module)).obstacle is None:
        marks = [formulas.FORMULAS, rules.EAGER_ONLY, *[rules.LARGE_ONLY] * formula.has_single_op]
        install(module, ["forward", *marks])


def _rewrite(module: nn.Module, owner: nn.Module) -> None:
    """For the sake of the norms in `owner`. It gets the marks that they all have."""
    taken = list(filter(is_taken, owner.modules()))
    marks = [m for m in (rules.EAGER_ONLY, rules.LARGE_ONLY) if all(m in vars(n) for n in taken)]
    for mark in (rules.EAGER_ONLY, rules.LARGE_ONLY):
        vars(module).pop(mark, None)
    install(module, reachable_methods(type(module)) + marks)


def _is_padded_convolution(module: nn.Module) -> bool:
    return isinstance(module, stock.CONVOLUTIONS) and type(module).forward not in rules.MODULES


def _calls_formula(module: nn.Module) -> bool:
    return any(formulas.FORMULAS in vars(child) for child in callable_children(module))


def _may_gain(module: nn.Module) -> bool:
    """A guess. A wrong one costs a fusion or a needless rewrite, never a result."""
    if norms.is_norm(module) or is_container(module):
        return False
    children = list(callable_children(module))
    if any(_has_norm_at(-1, child) or forms.sources(child) for child in children):
        return True
    # One block's last sum can go into the next one's first norm.
    if isinstance(module, nn.Sequential) and any(map(_calls_formula, children[1:])):
        return True
    return any(isinstance(child, stock.CONVOLUTIONS) for child in children) and any(
        isinstance(child, nn.Sequential) and _has_norm_at(0, child) for child in children
    )


def _has_norm_at(end: int, module: nn.Module) -> bool:
    if norms.CALLS in vars(module):
        return True
    dropouts = {rule.owner for rule in rules.MODULES.values() if rule.role == rules.DROPOUT}
    children = [child for child in callable_children(module) if type(child) not in dropouts]
    return bool(children) and _has_norm_at(end, children[end])


def _batch_weights(model: nn.Module) -> None:
    if is_container(model):
        for child in model.children():
            _batch_weights(child)
    elif (plan := weights.Plan(model)).is_batch:
        vars(model)[weights.PLAN] = plan
        install(model, [internals.CALL])
    else:
        vars(model).pop(weights.PLAN, None)
        _drop_idle_call(model)


def _drop_idle_call(model: nn.Module) -> None:
    is_idle = outermost.is_installed(model) and outermost.replayer_of(model) is None
    if is_idle and not weights.plan_of(model).is_batch:
        uninstall(model, internals.CALL)


def _restore(module: nn.Module) -> None:
    for mark in (rules.EXCLUDED, outermost.NO_GRAPHS):
        vars(module).pop(mark, None)
    uninstall(module)
    if forms.BUILT not in vars(module):
        forms.give_back(module)


def convert(model: nn.Module, memory_format: torch.memory_format) -> None:
    if not isinstance(memory_format, torch.memory_format):
        raise TypeError(
            f"accelerate: memory_format must be a torch.memory_format, got {memory_format!r}"
        )
    internals.convert_tensors(model, functools.partial(_in_format, memory_format))


def _in_format(memory_format: torch.memory_format, tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.dim() not in (4, 5):
        return tensor
    # Each of the two means channels-last for both ranks, where `model.to` would raise.
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        memory_format = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
    return tensor.to(memory_format=memory_format)
