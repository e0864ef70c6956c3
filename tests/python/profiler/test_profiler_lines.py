"""Python lines. These need no framework, so they run on any supported interpreter."""

import asyncio
import contextlib
import dataclasses
import fractions
import functools
import gc
import json
import os
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from profiles import MS, python, row, sources, write
from ridgeline.profiler import LineProfile


def work():
    return "worked"


def test_time_with_and_without_callees():
    def inner():
        time.sleep(0.02)

    with LineProfile() as profile:
        for _ in range(2):
            inner()
    call, sleep = row(profile, "inner()"), row(profile, "time.sleep")
    assert sources(profile) == ["time.sleep(0.02)", "for _ in range(2):", "inner()"]
    assert (call.hits, sleep.hits, row(profile, "for").hits) == (2, 2, 3)
    assert sleep.self_ns == sleep.time_ns >= 40 * MS
    assert call.time_ns == call.self_ns + sleep.time_ns
    assert (sleep.file, sleep.line) == (__file__, inner.__code__.co_firstlineno + 1)
    assert sleep.function == inner.__qualname__


def test_a_call_over_three_lines_is_counted_once():
    start = time.perf_counter_ns()
    with LineProfile() as profile:
        time.sleep(
            0.05,
        )
    assert 50 * MS <= sum(s.time_ns for s in profile.stats()) <= time.perf_counter_ns() - start


def test_recursion_is_counted_once():
    def descend(depth):
        return descend(depth - 1) if depth else time.sleep(0.02)

    with LineProfile() as profile:
        descend(9)
    line = row(profile, "return")
    assert line.hits == 10
    assert 20 * MS <= line.time_ns <= row(profile, "descend(9)").time_ns


def test_an_exception_ends_the_lines_it_passes():
    def fail():
        raise KeyError

    with LineProfile() as profile:
        with contextlib.suppress(KeyError):
            fail()
        time.sleep(0.1)
    assert row(profile, "raise").hits == 1
    assert row(profile, "raise").time_ns < 50 * MS < row(profile, "time.sleep").self_ns


def test_a_generator_behaves_as_before_and_is_not_charged_while_suspended():
    def echo():
        try:
            time.sleep((yield "ready"))
            yield "slept"
        except KeyError:
            yield "caught"

    with LineProfile() as profile:
        generator = echo()
        answers = [next(generator), generator.send(0.02)]
        time.sleep(0.1)
        answers.append(generator.throw(KeyError))
        generator.close()
    assert answers == ["ready", "slept", "caught"]
    assert row(profile, "time.sleep((yield").hits == 1
    assert row(profile, "time.sleep((yield").self_ns >= 20 * MS
    assert row(profile, 'yield "slept"').time_ns < 50 * MS


def test_coroutines_interleave():
    async def task():
        await asyncio.sleep(0.1)
        time.sleep(0.01)

    async def both():
        await asyncio.gather(task(), task())

    with LineProfile() as profile:
        asyncio.run(both())
    waiting, working = row(profile, "await asyncio.sleep"), row(profile, "time.sleep")
    assert (waiting.hits, working.hits) == (2, 2)
    assert waiting.time_ns < 50 * MS
    assert working.time_ns >= 20 * MS


def test_threads_are_counted_exactly_and_run_free_afterwards():
    def count(_):
        for number in range(5000):
            total = number
        return total

    with ThreadPoolExecutor(4) as pool:
        with LineProfile() as profile:
            assert list(pool.map(count, range(8))) == [4999] * 8
        assert set(pool.map(lambda _: count(0) and sys.gettrace(), range(8))) == {sys.gettrace()}
    assert row(profile, "total = number").hits == 40_000


def test_a_thread_that_was_running_joins_every_section():
    profile = LineProfile()
    with ThreadPoolExecutor(1) as pool:
        for _ in range(5):
            pool.submit(work).result()
            with profile:
                pool.submit(work).result()
    assert row(profile, 'return "worked"').hits == 5


def test_a_lambda_counts_the_calls_from_other_lines():
    functions = [lambda value: value + 1]
    with LineProfile() as profile:
        assert list(map(functions[0], range(3))) == [1, 2, 3]
    assert row(profile, "functions").hits == 3


def test_an_overflow_of_the_stack_is_not_charged_for_what_follows():
    def endless():
        return endless()

    with LineProfile() as profile:
        with contextlib.suppress(RecursionError):
            endless()
        time.sleep(0.2)
    assert row(profile, "return endless").time_ns < 100 * MS
    assert profile.report().warnings or row(profile, "time.sleep").hits == 1


def test_the_profilers_own_error_is_a_warning(tmp_path, monkeypatch):
    code = compile("ran = True", "relative.py", "exec")
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    names = {}
    with LineProfile() as profile:
        exec(code, names)
    assert names["ran"]
    assert "FileNotFoundError" in profile.report().warnings[0]


def test_a_reloaded_function_shows_its_new_source(tmp_path):
    profile, names = LineProfile(), {}
    for text in ("def f():\n    old = 1\n", "\n\ndef f():\n    new = 1\n"):
        exec(compile(text, write(tmp_path / "module.py", text), "exec"), names)
        with profile:
            names["f"]()
    assert row(profile, "new").line == 4


def straight(n):
    total = 0
    for i in range(n):
        if i % 3 == 0:
            continue
        total += sum(j for j in range(i))
        squares = [j * j for j in range(i)]
        total += len(sorted(squares, key=lambda j: -j))
    while total > 0:
        total //= 7
    return total


def winding(n):
    for i in range(n):
        try:
            with contextlib.nullcontext():
                yield 6 // (i % 2)
        except ZeroDivisionError:
            yield from range(2)
        finally:
            n -= 1


def recursive(n):
    if n < 2:
        return n
    return recursive(n - 1) + recursive(n - 2)


@pytest.mark.parametrize("function", [straight, winding, recursive])
def test_hits_equal_line_profilers(function):
    peer = pytest.importorskip("line_profiler").LineProfiler(function)
    ours = LineProfile()
    for profile in (peer, ours):
        with profile:
            result = function(9)
            result = result if isinstance(result, int) else list(result)
    (expected,) = peer.get_stats().timings.values()
    found = [(s.line, s.hits) for s in ours.stats() if s.function == function.__name__]
    assert found == sorted((line, hits) for line, hits, _ in expected)


def test_profiles_overlap_add_up_and_stop_in_any_order():
    first, second = LineProfile(), LineProfile()
    first.enable()
    first.enable()
    work()
    second.enable()
    work()
    first.disable()
    first.disable()
    work()
    work()
    second.disable()
    work()
    assert [row(p, "return").hits for p in (first, second)] == [2, 3]
    with first:
        with first:
            work()
        work()
    assert row(first, "return").hits == 4


def test_reading_needs_a_disabled_profile(tmp_path):
    with LineProfile() as profile:
        for read in (profile.stats, profile.dump, lambda: profile.save_json(tmp_path / "p.json")):
            with pytest.raises(RuntimeError, match="disable it"):
                read()
    assert not list(tmp_path.iterdir())


def test_an_empty_profile_dumps_nothing():
    profile = LineProfile()
    assert profile.dump_string() == ""
    profile.enable()
    profile.disable()
    assert (profile.dump_string(), profile.stats()) == ("", [])


def test_work_on_the_line_that_switches():
    profile = LineProfile()
    with profile: time.sleep(0.01)  # fmt: skip  # noqa: E701
    assert row(profile, "with").self_ns >= 10 * MS


def test_decorated_functions_keep_their_kind():
    profile = LineProfile()

    @profile
    @functools.cache
    def plain(value):
        return value + 1

    @profile
    def generator():
        yield (yield 1)

    @profile
    async def coroutine():
        return await asyncio.sleep(0, "done")

    values = generator()
    assert (plain(1), next(values), values.send(5), list(values)) == (2, 1, 5, [])
    assert asyncio.run(coroutine()) == "done"
    with pytest.raises(TypeError, match="concatenate"):
        plain("text")
    assert plain.__name__ == "plain"
    assert [row(profile, text).hits for text in ("return value", "yield", "return await")] == [
        2,
        1,
        1,
    ]
    assert type("Owner", (), {"method": profile(staticmethod(work))})().method() == "worked"
    with pytest.raises(TypeError, match="decorates functions"):
        profile(3)


@pytest.mark.parametrize(
    "include",
    [
        fractions,
        "fractions",
        fractions.__file__,
        [os.path.dirname(fractions.__file__)],
        fractions.Fraction,
        (fractions.Fraction.limit_denominator,),
    ],
    ids=["module", "name", "file", "folder", "class", "function"],
)
def test_installed_code_is_followed_only_if_included(include):
    with LineProfile() as plain, LineProfile(include) as included:
        fractions.Fraction(1, 3).limit_denominator(2)
    assert {line.file for line in plain.stats()} == {__file__}
    assert "Fraction.limit_denominator" in {line.function for line in included.stats()}


@pytest.mark.parametrize(
    ("include", "error"), [("no_such_thing", ValueError), (len, TypeError), ([3], TypeError)]
)
def test_a_bad_include(include, error):
    with pytest.raises(error, match="include"):
        LineProfile(include)


def test_generated_code_goes_to_the_calling_line():
    point = dataclasses.make_dataclass("Point", ["x"])
    with LineProfile() as profile:
        eval("point(1)")
    assert (sources(profile), point(1).x) == (['eval("point(1)")'], 1)


def test_code_objects_are_not_kept_or_confused(tmp_path):
    with LineProfile() as profile:
        for number in range(50):
            code = compile("pass", str(tmp_path / f"{number}.py"), "exec")
            exec(code, {})
            reference = weakref.ref(code)
            del code
    assert reference() is None
    assert [s.hits for s in profile.stats() if s.file != __file__] == [1] * 50
    reference = weakref.ref(profile._observer)
    del profile
    gc.collect()
    assert reference() is None


def test_the_source_is_as_it_was_when_it_ran(tmp_path):
    path = write(tmp_path / "edited.py", "before = 1\n")
    with LineProfile() as profile:
        exec(compile(path.read_text(), path, "exec"), {})
    path.write_text("after = 22\n")
    assert row(profile, "before").hits == 1


def test_no_hook_is_left_and_a_debuggers_comes_back():
    seen = []

    def debugger(frame, event, argument):
        seen.append((frame.f_code.co_name, event))
        return debugger

    def session():
        with LineProfile() as profile:
            work()
        seen.clear()
        work()
        return profile, sys.gettrace()

    before = sys.gettrace(), threading.gettrace()
    sys.settrace(debugger)
    try:
        profile, hook = session()
    finally:
        sys.settrace(before[0])
    assert hook is debugger
    assert seen[:3] == [("session", "line"), ("work", "call"), ("work", "line")]
    assert row(profile, "work()").hits == 1
    assert threading.gettrace() is before[1]
    if hasattr(sys, "monitoring"):
        assert "ridgeline" not in map(sys.monitoring.get_tool, range(6))


@pytest.mark.parametrize("core", ["ctrace", "pytrace"])
def test_coverage_works_afterwards(tmp_path, core):
    pytest.importorskip("coverage")
    script = """\
        from ridgeline.profiler import LineProfile
        def start():
            profile.enable()
        def stop():
            profile.disable(); len(profile.stats())
        profile = LineProfile()
        start()
        inside = 1
        stop()
        afterwards = 1
        assert [s.hits for s in profile.stats() if s.source == "inside = 1"] == [1]
        """
    write(tmp_path / "script.py", script)
    python(
        "-m",
        "coverage",
        "run",
        "--include=script.py",
        "script.py",
        cwd=tmp_path,
        COVERAGE_CORE=core,
    )
    python("-m", "coverage", "json", cwd=tmp_path)
    covered = json.loads((tmp_path / "coverage.json").read_text())["files"]["script.py"]
    assert {10, 11} <= set(covered["executed_lines"])


def test_a_forked_child_is_not_profiled_and_no_framework_is_loaded():
    script = """if True:
        import os, sys
        from ridgeline.profiler import LineProfile
        with LineProfile() as profile:
            if os.fork() == 0:
                os._exit(7 + len(profile.stats()) + (sys.gettrace() is not None))
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        print(len(profile.stats()), "torch" in sys.modules)
        """
    assert python("-c", script).stdout == "2 False\n"
