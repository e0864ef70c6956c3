"""What all models on one GPU share: a memory pool, a stream to capture on, and a lock.

Any graph may overwrite the memory of any other. So replays take turns, on the host by the lock and
on the GPU by an event, and each copies its result out before its turn ends.
"""

import contextlib
import ctypes
import functools
import gc
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

Value = TypeVar("Value")

_NON_BLOCKING, _THREAD_LOCAL = 1, 1  # CU_STREAM_NON_BLOCKING, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
_LARGE_SHARE = 0.02


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.generator = torch.cuda.default_generators[device.index]
        self._turn_ended = torch.cuda.Event()
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._pool_bytes = 0
        self._workspaces: torch.cuda.MemPool | None = None

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        """PyTorch hands the same 32 streams to everyone, and others' work would be captured too."""
        handle = ctypes.c_void_p()
        if error := _driver().cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
            raise RuntimeError(f"cuStreamCreate failed with error {error}")
        return torch.cuda.ExternalStream(handle.value, self.device)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def has_large_pool(self) -> bool:
        total = torch.cuda.get_device_properties(self.device).total_memory
        return self._pool_bytes > _LARGE_SHARE * total

    def timed(self, work: Callable[[], Value]) -> tuple[Value, float]:
        stream = torch.cuda.current_stream(self.device)
        stream.synchronize()
        start = time.perf_counter()
        result = work()
        stream.synchronize()
        return result, time.perf_counter() - start

    def begin_turn(self) -> torch.cuda.Stream:
        stream = torch.cuda.current_stream(self.device)
        self._turn_ended.wait(stream)
        return stream

    def end_turn(self, stream: torch.cuda.Stream) -> None:
        self._turn_ended.record(stream)

    @contextlib.contextmanager
    def capture(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Needs the lock. CUDA is usable afterwards, whatever goes wrong."""
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        sharer = next(iter(self._graphs), None)  # a pool lives as long as one of its graphs
        pool = torch.cuda.graph_pool_handle() if sharer is None else sharer.pool()
        if sharer is None:
            self._pool_bytes = 0
        with contextlib.ExitStack() as undo:
            undo.enter_context(torch.cuda.stream(self._stream))
            undo.callback(self.end_turn, self.begin_turn())
            scratch = self._prepare_blas()
            if gc.isenabled():  # destroying a dead model's graphs would break the capture
                gc.disable()
                undo.callback(gc.enable)
            undo.callback(self._count_growth, torch.cuda.memory_reserved(self.device))
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                scratch.zero_()  # PyTorch warns of an empty graph
                yield graph
            except BaseException:
                with contextlib.suppress(RuntimeError):  # it would only hide the cause
                    self._end_capture(graph, scratch)
                raise
            self._end_capture(graph, scratch)
        graph.instantiate()
        self._graphs.add(graph)

    def _count_growth(self, reserved_before: int) -> None:
        self._pool_bytes += torch.cuda.memory_reserved(self.device) - reserved_before

    def _prepare_blas(self) -> torch.Tensor:
        """Puts the stream's cuBLAS workspaces in a pool that is never freed. Returns any tensor.

        `torch.compile` drops all workspaces at times, while our graphs still use them.
        """
        if self._workspaces is None:
            self._workspaces = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(self._workspaces, self.device):
            matrix = torch.zeros(8, 8, device=self.device)
            return torch.addmm(matrix[0], matrix.mm(matrix), matrix)

    def _end_capture(self, graph: torch.cuda.CUDAGraph, scratch: torch.Tensor) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # In PyTorch 2.11, the allocators and the generator now take the capture to be still on.
            # Ending a valid one in its place lets them know.
            stream = ctypes.c_void_p(self._stream.cuda_stream)
            _driver().cuStreamBeginCapture_v2(stream, _THREAD_LOCAL)
            with contextlib.suppress(RuntimeError):
                scratch.zero_()
                graph.capture_end()
            _driver().cuStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))
            raise


_gpus: dict[torch.device, Gpu] = {}


def of(device: torch.device) -> Gpu:
    return _gpus.get(device) or _gpus.setdefault(device, Gpu(device))
