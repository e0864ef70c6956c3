"""GPU time. The cases that involve torch.profiler get their own process, since it keeps CUPTI."""

import gc
import json
import threading

import pytest
import torch

import ridgeline
from profiles import MS, python, row, write
from ridgeline.profiler import LineProfile

pytestmark = pytest.mark.gpu

LONG = 100_000_000  # cycles: at least 30 ms on any card


def spin():
    torch.cuda._sleep(LONG)


@pytest.fixture
def x():
    x = torch.ones(1 << 20, device="cuda")
    spin()
    (x + x)[0].item()
    return x


def assert_complete(profile):
    report = profile.report()
    assert (report.warnings, report.gpu_ns_without_line) == ([], 0)


def test_the_launch_has_the_gpu_time_and_the_copy_the_waiting(x):
    with LineProfile() as profile:
        torch.cuda._sleep(LONG)
        x[0].item()
    launch, copy = row(profile, "torch.cuda"), row(profile, "x[0]")
    assert launch.gpu_ns > 30 * MS
    assert 0 < copy.gpu_ns < launch.gpu_ns / 2
    assert copy.self_ns > launch.self_ns
    assert_complete(profile)


def test_only_the_report_waits(x):
    done = torch.cuda.Event()
    with LineProfile() as profile:
        for _ in range(20):
            spin()
        done.record()
    assert not done.query()
    assert row(profile, "torch.cuda._sleep").gpu_ns > 20 * 30 * MS
    assert_complete(profile)


def test_kernels_and_copies_from_any_library(x):
    images, matrix, host = x.view(4, 4, 256, 256), x.view(1024, 1024), x.cpu()
    with LineProfile() as profile:
        torch.mm(matrix, matrix)
        torch.conv2d(images, images[:, :, :3, :3])
        ridgeline.functional.instance_norm(images)
        x.copy_(host)
        x.clone()
    assert [line.gpu_ns > 0 for line in profile.stats()] == [True] * 5
    assert_complete(profile)


def test_threads_and_streams(x):
    def elsewhere():
        with torch.cuda.stream(torch.cuda.Stream()):
            spin()

    with LineProfile() as profile:
        thread = threading.Thread(target=elsewhere)
        thread.start()
        x.neg()
        thread.join()
    assert row(profile, "torch.cuda._sleep").gpu_ns > 30 * MS
    assert row(profile, "x.neg").gpu_ns > 0
    assert_complete(profile)


def test_profiles_come_and_go_while_another_thread_launches(x):
    stop = threading.Event()

    def launch():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not stop.is_set():
                x[:8].neg().sum().item()

    thread = threading.Thread(target=launch)
    thread.start()
    try:
        for _ in range(30):
            with LineProfile() as profile:
                x.abs()
            assert row(profile, "x.abs").gpu_ns > 0
    finally:
        stop.set()
        thread.join()


def test_overlapping_profiles_keep_to_their_own_launches(x):
    first, second = LineProfile(), LineProfile()
    first.enable()
    torch.cuda._sleep(LONG + 1)
    second.enable()
    torch.cuda._sleep(LONG + 2)
    first.disable()
    torch.cuda._sleep(LONG + 3)
    second.disable()
    shared = "torch.cuda._sleep(LONG + 2)"
    assert row(first, shared).gpu_ns == row(second, shared).gpu_ns > 30 * MS
    for profile in (first, second):
        assert sum(line.gpu_ns > 0 for line in profile.stats()) == 2
        assert_complete(profile)


def test_graphs_in_a_first_and_a_second_profile(x):
    graph = torch.cuda.CUDAGraph()
    with LineProfile() as capture, torch.cuda.graph(graph):
        spin()
        spin()
    assert row(capture, "torch.cuda._sleep").gpu_ns == 0
    assert_complete(capture)
    for _ in range(2):
        with LineProfile() as profile:
            graph.replay()
        assert row(profile, "graph.replay").gpu_ns > 2 * 30 * MS
        assert_complete(profile)


def test_beside_torch_profiler(tmp_path):
    script = """\
        import json, torch
        from ridgeline.profiler import LineProfile
        def spin():
            torch.cuda._sleep(20_000_000)
            torch.cuda.synchronize()
        def ours():
            with LineProfile() as profile:
                spin()
            report = profile.report()
            return sum(s.gpu_ns for s in report.lines), len(report.lines), report.warnings
        before = ours()
        with torch.profiler.profile() as peer:
            during = ours()
        theirs = sum(e.device_time for e in peer.events() if e.device_type.name == "CUDA")
        print(json.dumps([before, during, ours(), theirs]))
        """
    before, during, after, theirs = json.loads(python(write(tmp_path / "s.py", script)).stdout)
    assert before[0] > 5 * MS
    assert theirs > 5000
    assert during[:2] == [0, before[1]]
    assert "another profiler holds CUPTI" in during[2][0]
    assert after[0] > 5 * MS or after[2]


def test_enabling_does_not_start_cuda_so_children_can(tmp_path):
    script = """\
        import os, torch
        from ridgeline.profiler import LineProfile
        with LineProfile():
            if os.fork() == 0:
                os._exit(int(torch.ones(3, device="cuda").sum()))
            print(os.waitstatus_to_exitcode(os.wait()[1]))
        """
    assert python(write(tmp_path / "script.py", script)).stdout == "3\n"


def test_waiting_and_only_that_is_counted_as_such(x):
    event, host = torch.cuda.Event(), x.cpu()
    with LineProfile() as profile:
        for wait in range(5):
            spin()
            event.record()
            if wait == 0:
                x[0].item()
            elif wait == 1:
                x.cpu()
            elif wait == 2:
                host.cuda()
            elif wait == 3:
                event.synchronize()
            else:
                torch.cuda.synchronize()
    waits = [line for line in profile.stats() if line.wait_ns]
    assert len(waits) == 5
    assert all(25 * MS < line.wait_ns <= line.self_ns for line in waits)


def test_peak_memory_by_line_leaves_pytorchs_own_peak_alone(x):
    def temporary():
        torch.empty(64 << 20, dtype=torch.uint8, device="cuda")

    class Hungry(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sum())

        @staticmethod
        def backward(ctx, grad):
            torch.empty(128 << 20, dtype=torch.uint8, device="cuda")

    torch.empty(512 << 20, dtype=torch.uint8, device="cuda")
    gc.collect()
    base, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    with LineProfile() as profile:
        temporary()
        kept = torch.empty(16 << 20, dtype=torch.uint8, device="cuda")
        loss = Hungry.apply(x.requires_grad_())
        loss.backward()
    megabytes = {
        start: round((row(profile, start).peak_bytes - base) / 2**20)
        for start in ("temporary()", "kept =", "loss =", "loss.backward")
    }
    assert megabytes == {"temporary()": 64, "kept =": 16, "loss =": 16, "loss.backward": 144}
    assert torch.cuda.max_memory_allocated() == peak > len(kept)
    assert_complete(profile)
