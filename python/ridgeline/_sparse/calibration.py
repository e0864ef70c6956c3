"""Shows each layer the inputs that it gets once the layers before it are pruned.

Layers are pruned a stage at a time: a stage is a block of the model, such as a transformer layer.
Each stage takes one run of the model per batch, so the model's own code builds masks and positions.
The runs are short: they end after the stage, and start from the kept output of an earlier block.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as trees

from ridgeline._torch.models import with_attribute


@dataclasses.dataclass
class Stage:
    name: str
    layers: list[str]
    most_calls: int = 0
    """In any one batch."""
    batches: int = 0
    """How many batches reach it."""

    @property
    def container(self) -> str:
        return self.name.rpartition(".")[0]


@dataclasses.dataclass
class _Shortcut:
    """Blocks of one container that need not run: each returns what the last of them did."""

    blocks: list[str]
    outputs: list[Any]


class _StageDone(BaseException):
    """Not an Exception, so that the model's own handlers let it pass."""


def as_batches(calibration: Any, device: torch.device) -> list[tuple[Any, dict[str, Any]]]:
    """Positional and keyword arguments for each call."""
    if isinstance(calibration, (Tensor, Mapping)):
        calibration = [calibration]
    if isinstance(calibration, (str, bytes)) or not isinstance(calibration, Iterable):
        raise TypeError(
            f"sparsify: calibration must hold the model's inputs, got {type(calibration).__name__}"
        )
    batches: list[tuple[Any, dict[str, Any]]] = []
    for batch in calibration:
        if isinstance(batch, Mapping):
            batches.append(((), dict(batch)))
        else:
            batches.append((tuple(batch) if isinstance(batch, (tuple, list)) else (batch,), {}))
    if not batches:
        raise ValueError("sparsify: calibration is empty")
    return trees.tree_map_only(Tensor, lambda tensor: tensor.to(device), batches)


def _copied(tree: Any) -> Any:
    """The model may write to its inputs and its blocks' outputs."""
    return trees.tree_map_only(Tensor, torch.clone, tree)


def _returning(output: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: _copied(output)


def unnested(tensor: Tensor) -> Tensor:
    return torch.cat(tensor.unbind()) if tensor.is_nested else tensor


def _input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return unnested(args[0] if args else next(iter(kwargs.values())))


class Replay:
    """Runs a model in evaluation mode over the calibration batches."""

    def __init__(self, model: nn.Module, batches: list[tuple[Any, dict[str, Any]]]) -> None:
        self.model, self.batches = model, batches
        self.shortcuts: dict[str, _Shortcut] = {}
        self.previous: Stage | None = None

    def survey(self, layers: list[str]) -> list[Stage]:
        """The layers that are called, by stage, in the order of the calls. Changes nothing."""
        stages: dict[str, Stage] = {}
        calls: collections.Counter[str] = collections.Counter()
        homes = {layer: self._stage_of(layer) for layer in layers}

        def meet(layer: str, module: nn.Module, args: Any, kwargs: Any) -> None:
            if not _input_of(args, kwargs).isfinite().all():
                raise ValueError(f"sparsify: calibration gives {layer!r} an input with Inf or NaN")
            stage = stages.setdefault(homes[layer], Stage(homes[layer], []))
            if layer not in stage.layers:
                stage.layers.append(layer)

        with contextlib.ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(self._before(layer, functools.partial(meet, layer)))
            for name in set(homes.values()):
                hooks.enter_context(self._before(name, lambda *_, name=name: calls.update([name])))
            for batch in range(len(self.batches)):
                calls.clear()
                self._run(batch, {})
                for stage in stages.values():
                    stage.most_calls = max(stage.most_calls, calls[stage.name])
                    stage.batches += calls[stage.name] > 0
        return list(stages.values())

    def show(self, stage: Stage, watchers: Mapping[str, Callable[[Tensor], None]]) -> None:
        """Gives each watcher its layer's inputs. Call it for the stages in order."""

        def watch(layer: str, module: nn.Module, args: Any, kwargs: Any) -> None:
            input = _input_of(args, kwargs)
            watchers[layer](input.reshape(input.shape[:-1].numel(), input.shape[-1]).float())

        self.drop_wrong_shortcuts(stage)
        previous, self.previous = self.previous, stage
        outputs: list[Any] = []
        with contextlib.ExitStack() as hooks:
            for layer in watchers:
                hooks.enter_context(self._before(layer, functools.partial(watch, layer)))
            if previous is not None and self._runs_once(previous):
                hooks.enter_context(
                    self._after(previous.name, lambda y: outputs.append(_copied(y)))
                )
            self._run_through(stage, range(len(self.batches)), self.shortcuts)
        if previous is not None and len(outputs) == len(self.batches):
            earlier = self.shortcuts.get(previous.container, _Shortcut([], []))
            self.shortcuts[previous.container] = _Shortcut(
                [*earlier.blocks, previous.name], outputs
            )

    def outputs(
        self, stage: Stage, batch: int, learn: Callable[[Any], None] | None = None
    ) -> list[Any]:
        """Of each call of the stage that was shown last. `learn` gets them with their gradients."""
        outputs = []

        def begin(*_: object) -> None:
            torch.set_grad_enabled(learn is not None)

        def finish(output: Any) -> Any:
            if learn is not None:
                learn(output)
            torch.set_grad_enabled(False)
            outputs.append(_copied(output))
            return _copied(output)

        with self._before(stage.name, begin), self._after(stage.name, finish):
            self._run_through(stage, [batch], self.shortcuts)
        return outputs

    def _runs_once(self, stage: Stage) -> bool:
        return stage.most_calls == 1 and stage.batches == len(self.batches)

    def _stage_of(self, layer: str) -> str:
        """The outermost member of a list of modules that holds the layer, or else the layer."""
        parts = layer.split(".")
        for depth in range(len(parts)):
            parent = self.model.get_submodule(".".join(parts[:depth]))
            if isinstance(parent, (nn.ModuleList, nn.Sequential)):
                return ".".join(parts[: depth + 1])
        return layer

    def drop_wrong_shortcuts(self, stage: Stage) -> None:
        """They assume that a block feeds only the next. The first batch shows whether it does."""
        if not self.shortcuts:
            return
        expected = self._first_inputs(stage, {})
        for container in reversed(list(self.shortcuts)):
            # A model may fail in any way on an output of the wrong shape.
            with contextlib.suppress(Exception):
                found = self._first_inputs(stage, self.shortcuts)
                if len(found) == len(expected) > 0 and all(map(torch.equal, found, expected)):
                    return
            del self.shortcuts[container]

    def _first_inputs(self, stage: Stage, shortcuts: dict[str, _Shortcut]) -> list[Tensor]:
        inputs: list[Tensor] = []

        def keep(module: nn.Module, args: Any, kwargs: Any) -> None:
            inputs.append(_input_of(args, kwargs).clone())

        with contextlib.ExitStack() as hooks:
            for layer in stage.layers:
                hooks.enter_context(self._before(layer, keep))
            self._run_through(stage, [0], shortcuts)
        return inputs

    def _run_through(
        self, stage: Stage, batches: Iterable[int], shortcuts: dict[str, _Shortcut]
    ) -> None:
        def leave(output: Any) -> None:
            if stage.most_calls == 1:
                raise _StageDone

        with self._after(stage.name, leave):
            for batch in batches:
                with contextlib.suppress(_StageDone):
                    self._run(batch, shortcuts)

    def _run(self, batch: int, shortcuts: dict[str, _Shortcut]) -> None:
        args, kwargs = _copied(self.batches[batch])
        with contextlib.ExitStack() as changes:
            changes.enter_context(_evaluating(self.model))
            for shortcut in shortcuts.values():
                for name in shortcut.blocks:
                    block = self.model.get_submodule(name)
                    forward = _returning(shortcut.outputs[batch])
                    changes.enter_context(with_attribute(block, "forward", forward))
            self.model(*args, **kwargs)

    def _before(self, name: str, hook: Callable[..., None]) -> Any:
        return self.model.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True)

    def _after(self, name: str, hook: Callable[[Any], Any]) -> Any:
        return self.model.get_submodule(name).register_forward_hook(lambda _, x, y: hook(y))


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training
