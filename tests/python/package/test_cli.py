"""The command line and the environment variables."""

import json
import math
import os
import re
import subprocess
import sys

import pytest
import torch

import ridgeline
from ridgeline._bench import report, suite
from ridgeline._bench.result import Result
from ridgeline._cli import main


def python(*args, **environment):
    done = subprocess.run(
        [sys.executable, *args], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def bench(*arguments):
    """In a process of its own, since it changes how memory is allocated."""
    return python("-m", "ridgeline", "bench", *arguments).stdout


def test_info():
    text = python("-m", "ridgeline", "info").stdout
    assert f"version: {ridgeline.__version__}" in text
    for name in ("GPU targets", "CPU instruction set", "PyTorch", "JAX", "TensorFlow"):
        assert f"\n{name}: " in text


@pytest.mark.parametrize(
    ("setting", "shown"), [("baseline", "baseline\n"), ("mmx", "none (RIDGELINE_CPU_ISA must be")]
)
def test_info_shows_the_instruction_set(setting, shown):
    text = python("-m", "ridgeline", "info", RIDGELINE_CPU_ISA=setting).stdout
    assert f"CPU instruction set: {shown}" in text


def test_without_pytorch():
    code = "import sys; sys.modules['torch'] = None; from ridgeline._cli import main; "
    done = python("-c", code + "assert main(['info']) == 0 and main(['demo']) == 1")
    assert "PyTorch: not usable" in done.stdout
    assert "pip install 'ridgeline[torch]'" in done.stderr


def test_demo(capsys):
    assert main(["demo"]) == 0
    text = capsys.readouterr().out
    assert len(re.findall(r"\d ms a step", text)) == 2
    difference, magnitude = re.search(r"outputs: (\S+), of values up to (\S+)", text).groups()
    assert float(difference) < 0.01 * float(magnitude)


def test_bench(tmp_path):
    pytest.importorskip("matplotlib")
    figures, chart = tmp_path / "figures.json", tmp_path / "chart.png"
    arguments = ["--no-compile", "--json", str(figures), "--plot", str(chart)]
    shown = bench("28(-cl-eval|-eval-cl-f32)$|host-bn$", *arguments)
    kernel, host = json.loads(figures.read_text())["results"]
    assert (
        kernel["speedup"]
        == kernel["times"]["eager"]["forward"] / kernel["times"]["ridgeline"]["forward"]
    )
    assert f"{host['times']['ridgeline']['step']:.1f}" in shown
    assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_bench_beside_cudnn_and_another_stream(tmp_path):
    pytest.importorskip("cudnn")
    figures = tmp_path / "figures.json"
    bench("^(bn-resnet-14|crowded-bn-resnet-28)-cl$", "--no-compile", "--json", str(figures))
    kernel, crowded = json.loads(figures.read_text())["results"]
    assert kernel["times"].keys() == {"ridgeline", "eager", "cuDNN"}
    assert crowded["ratios"]["crowded / alone"] < 2


def test_the_chart_gives_each_rival_its_best_layout():
    def result(name, ours, eager):
        return Result(name, "", {"ridgeline": {"step": ours}, "eager": {"step": eager}})

    results = [result("model-a-cl", 1, 9), result("model-a", 2, 3), result("in-cl", 1, 5)]
    speedups = {each.name: each.speedup() for each in report._in_best_layouts(results)}
    assert speedups == {"model-a": 3, "in-cl": 5}


@pytest.mark.gpu
def test_graphs_and_run_bench(tmp_path):
    figures = tmp_path / "figures.json"
    bench("^graphs-.*-resnet18|^run-", "--no-compile", "--json", str(figures))
    results = {each["name"]: each for each in json.loads(figures.read_text())["results"]}
    assert results["graphs-torchvision-resnet18"]["speedup"] > 1
    assert results["graphs-new-shapes-resnet18"]["extras"] == {"kB gained": {"ridgeline": 0}}
    assert list(results["run-resnet18"]["times"]) == ["ridgeline", "accelerate by hand"]


@pytest.mark.slow
def test_model_bench(tmp_path):
    figures = tmp_path / "figures.json"
    bench("zoo-transformers-ResNet|model-unet3d-patch-cl", "--no-compile", "--json", str(figures))
    small, large = json.loads(figures.read_text())["results"]
    assert small["ratios"].keys() == {"inference speed-up", "step speed-up"}
    assert large["times"]["ridgeline"]["inference"] > 0


@pytest.mark.slow
def test_sparse_bench(tmp_path):
    figures = tmp_path / "figures.json"
    workloads = r"sparse-((f32-8192x4096|int8-4096x4096)-16|eager|decode-bf16)$"
    bench(workloads, "--json", str(figures))
    results = json.loads(figures.read_text())["results"]
    assert len(results) == 3
    assert all(result["speedup"] > 0 for result in results)
    memory = results[-1]["extras"]["weights and cache, MB"]
    assert 9 / 16 < memory["ridgeline"] / memory["eager"] < 0.85  # embeddings stay dense


@pytest.mark.skipif(torch.cuda.is_available(), reason="the benchmark would choose the GPU")
@pytest.mark.slow
def test_cpu_bench(tmp_path):
    shapes = [
        w
        for w in suite.workloads(torch.device("cpu"))
        if hasattr(w, "dtype") and hasattr(w, "shape")
    ]
    assert len(shapes) == 106
    shapes = [w for w in shapes if "decode" not in w.name]
    assert all(10e6 <= math.prod(w.shape) * w.dtype.itemsize <= 100e6 for w in shapes)

    figures = tmp_path / "figures.json"
    workloads = "masked-bn-conformer|threads-in|wn-wav2vec2-f32|sparse-f32.*-1$"
    bench(workloads, "--no-compile", "--json", str(figures))
    masked, weight, threads, product = json.loads(figures.read_text())["results"]
    assert masked["ratios"]["masked / unmasked"] == pytest.approx(1 / masked["speedup"])
    assert min(weight["speedup"], product["speedup"]) > 0
    for name, times in threads["times"].items():
        most = times[str(torch.get_num_threads())]
        assert threads["ratios"][f"gain of {name}"] == times["1"] / most


@pytest.mark.slow
def test_jax_bench(tmp_path):
    pytest.importorskip("jax")
    figures = tmp_path / "figures.json"
    bench("^jax-in-unet3d-32-cl(-f32)?$", "--no-compile", "--json", str(figures))
    (result,) = json.loads(figures.read_text())["results"]
    steps = {name: phases["step"] for name, phases in result["times"].items()}
    assert result["ratios"] == {
        "speed-up over XLA": steps["XLA"] / steps["ridgeline"],
        "time over PyTorch's route": steps["ridgeline"] / steps["through PyTorch"],
    }


@pytest.mark.slow
def test_profiler_bench(tmp_path):
    pytest.importorskip("line_profiler")
    figures = tmp_path / "figures.json"
    bench("^profiler", "--no-compile", "--json", str(figures))
    lines, training = json.loads(figures.read_text())["results"]
    assert lines["times"].keys() == {"ridgeline", "line_profiler"}
    assert training["setup"]["warnings"] == []
    assert training["times"]["ridgeline"]["step"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "no workload matches"),
        (["("], "no regular expression"),
        (["--json", "missing/figures.json"], "--json must name a file"),
        (["--plot", "chart.txt"], "--plot must end in"),
    ],
)
def test_bench_refuses_before_it_runs(capsys, arguments, message):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_trace_shows_that_dense_layouts_take_no_copy(device):
    code = f"""
import torch, ridgeline
for order in ((0, 1, 2, 3), (0, 2, 3, 1), (1, 2, 3, 0)):
    x = torch.empty_permuted((2, 4, 5, 6), order, device="{device}").normal_().requires_grad_()
    ridgeline.functional.group_norm(x, 2).backward(x.detach())
ridgeline.functional.instance_norm(x[..., ::2])
"""
    lines = python("-c", code, RIDGELINE_TRACE="1", RIDGELINE_NVTX="1").stderr.splitlines()
    pattern = r"ridgeline: (\w+) \(2, 4, 5, .\) float32 \S+ plan=.* copies=(\d) .*before=.*launch="
    calls = [match.groups() for line in lines if (match := re.match(pattern, line))]
    assert calls == [("group_norm", "0"), ("group_norm_backward", "0")] * 3 + [
        ("instance_norm", "1")
    ]
