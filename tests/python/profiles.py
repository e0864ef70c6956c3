"""What the profiler's tests share."""

import os
import subprocess
import sys
import textwrap

from ridgeline._profiler.records import Finding, LayerStats, SteadyStats
from ridgeline.profiler import LineStats, Report

MS = 1_000_000


def row(profile, source):
    """The one line that starts with this text."""
    (found,) = [line for line in profile.stats() if line.source.strip().startswith(source)]
    return found


def sources(profile):
    return [line.source.strip() for line in profile.stats()]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def python(*args, cwd=None, check=True, **environment):
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def line_at(number, source, ms):
    return LineStats("/app/train.py", number, "main", source, 1, ms * MS, ms * MS, 0, 0, 0)


def steady_report(steps, lines, norm_ms=30, prefix=""):
    """A made-up one, with a step as long as its lines that are no imports."""

    def layer(name, kind, ms):
        return LayerStats("Net", name, kind, steps, ms * MS, ms * MS, 0, 0, 0, 0, False)

    layers = [
        layer("", "Net", 1),
        layer(f"{prefix}stem", "Conv2d", 4),
        layer(f"{prefix}block", "<i>Block", 1),
        layer(f"{prefix}block.act", "ReLU", 2),
        layer(f"{prefix}block.norm", "GroupNorm", norm_ms),
    ]
    ns = sum(line.self_ns for line in lines if not line.source.startswith("import"))
    steady = SteadyStats(steps, {"data": ns // 4, "forward": ns - ns // 4}, 0, 0, lines, layers)
    finding = Finding("input", 0.25, "The loop waits <for> data.", lines[-1].file, lines[-1].line)
    return Report(lines, 0, [], {}, steps, ns, layers, [finding], steady)
