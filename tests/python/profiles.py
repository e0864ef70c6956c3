"""What the profiler's tests share."""

import os
import subprocess
import sys
import textwrap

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
