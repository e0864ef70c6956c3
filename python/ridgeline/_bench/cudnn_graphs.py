"""cuDNN's graph API as a peer, for channels-last batch and instance norm. It has no group norm.

Its forward has ReLU fused where it can. Its backward has no activation, which favours it.
"""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ridgeline._bench import timing

CUDNN = "cuDNN"
_PLANS_TRIED = 4
_EPS, _MOMENTUM = 1e-5, 0.1


def is_installed() -> bool:
    return importlib.util.find_spec("cudnn") is not None


@functools.cache
def _handle() -> Any:
    import cudnn

    return cudnn.create_handle()


def _as_image(tensor: Tensor) -> Tensor:
    """(N, C, positions, 1), channels-last."""
    samples, channels, *_ = tensor.shape
    return tensor.detach().movedim(1, -1).view(samples, -1, 1, channels).permute(0, 3, 1, 2)


class _Graph:
    """`define(graph, *inputs)` returns the outputs, which are laid out like `outputs`."""

    def __init__(
        self, define: Callable[..., Sequence[Any]], inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        import cudnn

        wide = cudnn.data_type.FLOAT
        graph = self.graph = cudnn.pygraph(
            intermediate_data_type=wide, compute_data_type=wide, handle=_handle()
        )
        self.ports = [
            graph.tensor(t.shape, t.stride(), t.dtype, is_pass_by_value=t.is_cpu) for t in inputs
        ]
        for port, like in zip(define(graph, *self.ports), outputs, strict=True):
            port.set_output(True).set_dim(like.shape).set_stride(like.stride())
            self.ports.append(port.set_data_type(like.dtype))
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.check_support()
        count = min(graph.get_execution_plan_count(), _PLANS_TRIED)
        self.workspaces = {
            plan: outputs[0].new_empty(
                graph.get_workspace_size_plan_at_index(plan), dtype=torch.uint8
            )
            for plan in range(count)
            if self._builds(plan)
        }

    def _builds(self, plan: int) -> bool:
        import cudnn

        try:
            self.graph.build_plan_at_index(plan)
        except (cudnn.cudnnGraphNotSupportedError, RuntimeError):
            return False
        return True

    def run(self, plan: int, tensors: list[Tensor]) -> None:
        import cudnn

        cudnn.set_stream(_handle(), torch.cuda.current_stream().cuda_stream)
        bound = dict(zip(self.ports, tensors, strict=True))
        self.graph.execute_plan_at_index(bound, self.workspaces[plan], plan, _handle())


class _Norm:
    def __init__(self, op: str, relu: bool, x: Tensor) -> None:
        self.op, self.relu = op, relu
        samples, channels = x.shape[:2]

        def ones(rows: int) -> Tensor:
            return _as_image(torch.ones(rows, 1, channels, device=x.device).movedim(-1, 1))

        self.weight, self.bias = ones(1), ones(1)
        self.statistics = [ones(samples if op == "instance" else 1) for _ in range(2)]
        self.gradients = [ones(1), ones(1)]
        self.running = [ones(1), ones(1)] if op == "batch" else []
        numbers = (_EPS, _MOMENTUM) if op == "batch" else (_EPS,)
        self.numbers = [torch.full((1, 1, 1, 1), number) for number in numbers]
        self.forward_graph = _Graph(self._define_forward, *self._forward_tensors(x))
        self.backward_graph = _Graph(self._define_backward, *self._backward_tensors(x, x))

    def _define_forward(self, graph: Any, *ports: Any) -> list[Any]:
        import cudnn

        if self.op == "batch":
            output, *others = graph.batchnorm(*ports)
        else:
            output, *others = graph.instancenorm(cudnn.norm_forward_phase.TRAINING, *ports)
        return [graph.relu(output) if self.relu else output, *others]

    def _define_backward(self, graph: Any, *ports: Any) -> list[Any]:
        return getattr(graph, f"{self.op}norm_backward")(*ports)

    def _forward_tensors(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        inputs = [x, self.weight, self.bias, *self.running, *self.numbers]
        return inputs, [torch.empty_like(x), *self.statistics, *self.running]

    def _backward_tensors(self, x: Tensor, grad: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        return [grad, x, self.weight, *self.statistics], [torch.empty_like(x), *self.gradients]

    def forward(self, plan: int, x: Tensor, _: Tensor) -> Tensor:
        inputs, outputs = self._forward_tensors(x)
        self.forward_graph.run(plan, inputs + outputs)
        return outputs[0]

    def backward(self, plan: int, x: Tensor, grad: Tensor) -> Tensor:
        inputs, outputs = self._backward_tensors(x, grad)
        self.backward_graph.run(plan, inputs + outputs)
        return outputs[0]

    def step(self, plans: tuple[int, int], x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward(plans[0], x, grad), self.backward(plans[1], x, grad)

    def check(self, plans: tuple[int, int], x: Tensor, grad: Tensor) -> None:
        wide = x.float().requires_grad_()
        if self.op == "batch":
            z = functional.batch_norm(wide, None, None, training=True) + 1
        else:
            z = functional.instance_norm(wide) + 1
        expected = (z.relu() if self.relu else z, *torch.autograd.grad(z, wide, grad.float()))
        timing.check_close(CUDNN, zip(self.step(plans, x, grad), expected, strict=True))


def _build(op: str, activated: bool, x: Tensor) -> _Norm | None:
    import cudnn

    for relu in (True, False) if activated else (False,):
        try:
            norm = _Norm(op, relu, x)
        except cudnn.cudnnGraphNotSupportedError:
            continue
        if norm.forward_graph.workspaces and norm.backward_graph.workspaces:
            return norm
    return None


def microseconds(
    op: str, activated: bool, rotation: Sequence[tuple[Tensor, Tensor]]
) -> dict[str, float] | None:
    """Forward and step, with the best of cuDNN's first plans. None if it has none."""
    images = [(_as_image(x), _as_image(grad)) for x, grad in rotation]
    if (norm := _build(op, activated, images[0][0])) is None:
        return None

    def fastest(run: Callable[..., object], plans: Any) -> tuple[Any, float]:
        rivals = {plan: [functools.partial(run, plan, *each) for each in images] for plan in plans}
        times = timing.microseconds_each(rivals, images[0][0].device)
        return min(times.items(), key=lambda item: item[1])

    forward_plan, forward = fastest(norm.forward, norm.forward_graph.workspaces)
    plans = (forward_plan, fastest(norm.backward, norm.backward_graph.workspaces)[0])
    norm.check(plans, *images[0])
    return {"forward": forward, "step": fastest(norm.step, [plans])[1]}
