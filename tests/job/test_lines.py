"""The recorder of executed lines."""

import sys
import threading
from contextlib import contextmanager
from types import ModuleType

import pytest

from launcher.job.used.lines import received, recording
from launcher.runs.stale.statements import jump

needs_monitoring = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")

PICK = """\
def pick(first):
    if first:
        return 1
    return 2
"""


def load(source, file="own.py", **namespace):
    exec(compile(source, file, "exec"), namespace)
    return namespace


def record():
    return recording(lambda file: file == "own.py")


def numbers(lines, file="own.py"):
    return {number for number in lines.found().get(file, ()) if number > 0}


@contextmanager
def other_tool(tool):
    sys.monitoring.use_tool_id(tool, "another tool")
    try:
        yield
    finally:
        sys.monitoring.set_events(tool, 0)
        sys.monitoring.free_tool_id(tool)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="has sys.monitoring")
def test_python_3_11_cannot_know():
    with record() as lines:
        assert load(PICK)["pick"](True) == 1
        received({"own.py": frozenset({1})})
        assert lines.found() is None
    assert lines.found() is None


@needs_monitoring
def test_only_the_executed_lines_of_own_files_are_found():
    with record() as lines:
        load(PICK, "library.py")["pick"](False)  # Python calls its code equal to the own file's.
        pick = load(PICK)["pick"]
        assert numbers(lines) == {1}
        pick(True)
    pick(False)
    assert lines.found() == {"own.py": {1, 2, 3, jump(2, 3)}}


@needs_monitoring
def test_each_recording_gets_the_lines_that_an_earlier_one_has_seen():
    pick = load(PICK)["pick"]
    for first, expected in [(True, {2, 3}), (True, {2, 3}), (False, {2, 4}), (True, {2, 3})]:
        with record() as lines:
            pick(first)
        assert numbers(lines) == expected


@needs_monitoring
def test_recordings_nest_and_overlap_with_files_of_their_own():
    pick, other = load(PICK)["pick"], load(PICK, "other.py")["pick"]
    second = recording(lambda file: file in ("own.py", "other.py"))
    with record() as early:
        pick(True), other(True)
        with record() as inner:
            pick(True)
        late = second.__enter__()
        other(True)
    pick(False)
    second.__exit__(None, None, None)
    assert numbers(early) == numbers(inner) == numbers(late, "other.py") == {2, 3}
    assert numbers(late) == {2, 4} and list(early.found()) == ["own.py"]


@needs_monitoring
def test_a_function_that_is_already_running_is_recorded():
    source = """\
def loop():
    for _ in range(3):
        with record() as lines:
            step = 1
        yield lines
"""
    with record():
        nested = list(load(source, record=record)["loop"]())
    alone = list(load(source, record=record)["loop"]())
    assert [4 in numbers(lines) for lines in nested + alone] == [True] * 6


@needs_monitoring
@pytest.mark.parametrize(
    ("go_on", "expected"),
    [(next, {3, 4}), (lambda steps: steps.throw(KeyError), {5, 6})],
    ids=["next", "throw"],
)
def test_a_generator_that_began_earlier_is_recorded(go_on, expected):
    source = """\
def steps():
    try:
        yield 1
        yield 2
    except KeyError:
        yield 3
"""
    steps = load(source)["steps"]()
    next(steps)
    with record() as lines:
        go_on(steps)
    assert numbers(lines) == expected


@needs_monitoring
def test_a_thread_that_began_earlier_is_recorded():
    source = """\
def work():
    began.set(); go.wait()
    done = True
"""
    began, go = threading.Event(), threading.Event()
    thread = threading.Thread(target=load(source, began=began, go=go)["work"])
    thread.start()
    began.wait()
    with record() as lines:
        go.set()
        thread.join()
    assert numbers(lines) == {2, 3}


@needs_monitoring
def test_threads_that_record_at_once_miss_nothing():
    pick, seen = load(PICK)["pick"], []

    def work(first):
        for _ in range(200):
            with record() as lines:
                pick(first)
            seen.append(({2, 3} if first else {2, 4}) <= numbers(lines))

    threads = [threading.Thread(target=work, args=[index % 2]) for index in range(4)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen == [True] * 800


@needs_monitoring
@pytest.mark.parametrize("calls", [1, 5000])
def test_a_test_that_turns_false_late_is_not_taken_for_always_true(calls):
    pick = load(PICK)["pick"]
    with record() as lines:
        for first in [True] * calls + [False]:
            pick(first)
    assert lines.found() == {"own.py": {2, 3, 4, jump(2, 3), jump(2, 0)}}


@needs_monitoring
def test_a_long_loop_stops_calling_the_recorder():
    loop = load("def loop():\n  for i in range(10_000):\n    if i >= 0:\n      abs(i)")["loop"]

    class Name(str):
        lookups = 0

        def __hash__(self):
            Name.lookups += 1
            return super().__hash__()

    loop.__code__ = loop.__code__.replace(co_filename=Name("own.py"))
    with record() as lines:
        loop()
    assert 0 < Name.lookups < 100  # The recorder looks up the file of each line that it hears of.
    assert numbers(lines) == {2, 3, 4}


@needs_monitoring
def test_received_lines_go_to_the_open_recordings():
    with record() as closed:
        pass
    with record() as outer:
        with record() as inner:
            received({"stored.py": frozenset({7})})
        assert outer.found() == inner.found() == {"stored.py": {7}}
        received(None)
        with record() as later:
            pass
    assert outer.found() is None and inner.found() and closed.found() == later.found() == {}


@needs_monitoring
def test_without_a_free_tool_id_the_lines_are_unknown():
    with other_tool(3), other_tool(4), record() as lines:
        assert lines.found() is None
    with other_tool(4), record() as lines:
        load(PICK)
    assert numbers(lines) == {1}
    assert sys.monitoring.get_tool(3) is sys.monitoring.get_tool(4) is None


@needs_monitoring
@pytest.mark.parametrize(
    "disturb",
    [
        lambda code: sys.monitoring.set_events(4, 0),
        lambda code: sys.monitoring.set_local_events(4, code, 0),
        lambda code: sys.monitoring.register_callback(4, sys.monitoring.events.LINE, None),
        lambda code: sys.monitoring.free_tool_id(4),
    ],
)
def test_the_lines_are_unknown_if_someone_took_the_events(disturb):
    pick = load(PICK)["pick"]
    with record() as outer:
        pick(True)
        disturb(pick.__code__)
        pick(False)
        with record() as inner:
            pick(False)
    assert outer.found() is None and numbers(inner) == {2, 4}


@needs_monitoring
def test_the_lines_are_unknown_if_a_library_may_translate_functions(monkeypatch):
    with record() as lines:
        monkeypatch.setitem(sys.modules, "numba", ModuleType("numba"))
    assert lines.found() is None


@needs_monitoring
@pytest.mark.parametrize("is_traced_first", [True, False])
def test_a_debugger_or_coverage_sees_every_line_too(is_traced_first):
    pick, traced, before = load(PICK)["pick"], [], sys.gettrace()

    def trace(frame, event, _):
        if event == "line" and frame.f_code is pick.__code__:
            traced.append(frame.f_lineno)
        return trace

    try:
        sys.settrace(trace if is_traced_first else None)
        with record() as lines:
            pick(True)
            sys.settrace(trace)
            pick(True), pick(False), pick(False)
        pick(True)
    finally:
        sys.settrace(before)
    assert traced == [2, 3] * (1 + is_traced_first) + [2, 4, 2, 4, 2, 3]
    assert numbers(lines) == {2, 3, 4}
