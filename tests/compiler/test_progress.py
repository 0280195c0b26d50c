"""The line on a terminal. Each compile here waits until the line shows, so nothing depends on speed."""

import os
import select
import sys
import threading

import pytest

import hlow
from hlow.backends.cpu.backend import CpuBackend
from hlow.compiler import progress

PROGRAM = "x = f32[3] parameter(0)\nROOT y = f32[3] negate(x)"


class Terminal:
    def __init__(self):
        self._screen, ours = os.openpty()
        self.file, self.received = open(ours, "w"), ""  # noqa: SIM115

    def read(self, seconds=0):
        if is_ready := bool(select.select([self._screen], [], [], seconds)[0]):
            self.received += os.read(self._screen, 4096).decode()
        return is_ready

    def wait_for(self, text):
        while text not in self.received:
            assert self.read(60), self.received

    def line(self):
        """As it now looks."""
        os.write(self.file.fileno(), b"\0")
        self.wait_for("\0")
        self.received, line = self.received.replace("\0", ""), ""
        assert "\n" not in self.received
        for piece in self.received.split("\r"):
            line = piece + line[len(piece) :]
        return line.strip()

    def close(self):
        self.file.close()
        os.close(self._screen)


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_DRAWS", 0.01)
    terminal = Terminal()
    yield terminal
    terminal.close()


def compile_on(terminal, monkeypatch, meanwhile, compile=lambda: hlow.compile(PROGRAM)):
    """pytest sets `sys.stderr` anew between a fixture and its test."""
    build = CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda *given: meanwhile(given[2]) or build(*given))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal.file)
        return compile()


def drawing_threads():
    return [thread for thread in threading.enumerate() if thread.name == "hlow progress"]


def test_the_line_names_the_stage_and_then_goes(terminal, monkeypatch):
    def meanwhile(options):
        terminal.wait_for("s: scheduling")
        options.progress("kernel 40 of 120\x1b")
        terminal.wait_for("s: kernel 40 of 120?")
        assert terminal.line().startswith("hlow: compiling for ")

    compile_on(terminal, monkeypatch, meanwhile)
    assert terminal.line() == "" and not drawing_threads()


@pytest.mark.parametrize("error", [hlow.HlowError, KeyboardInterrupt])
def test_the_line_goes_before_an_error_is_raised(terminal, monkeypatch, error):
    def meanwhile(options):
        terminal.wait_for("scheduling")
        raise error

    with pytest.raises(error):
        compile_on(terminal, monkeypatch, meanwhile)
    assert terminal.line() == "" and not drawing_threads()


def test_a_short_compile_writes_nothing(terminal, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 600)
    compile_on(terminal, monkeypatch, lambda options: None)
    assert terminal.line() == terminal.received == "" and not drawing_threads()


@pytest.mark.parametrize("is_closed", [False, True])
def test_without_a_terminal_there_is_no_thread(terminal, monkeypatch, tmp_path, is_closed):
    seen = []
    with open(tmp_path / "log", "w") as file:
        if is_closed:
            file.close()
        monkeypatch.setattr(terminal, "file", file)
        compile_on(terminal, monkeypatch, lambda options: seen.extend(drawing_threads()))
    assert not seen and not (tmp_path / "log").read_text()


def test_a_long_line_is_cut_so_that_it_does_not_wrap(terminal, monkeypatch):
    def meanwhile(options):
        options.progress("long " * 100)
        terminal.wait_for("long")

    compile_on(terminal, monkeypatch, meanwhile)
    assert terminal.line() == "" and max(map(len, terminal.received.split("\r"))) < 80


def test_another_thread_takes_the_line_when_it_is_free(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal.file)
    has_started, may_end = threading.Event(), threading.Event()

    def second():
        with progress.shown("second"):
            has_started.set()
            may_end.wait(60)

    with progress.shown("first"):
        terminal.wait_for("first")
        (thread := threading.Thread(target=second)).start()
        has_started.wait(60)
        assert "first" in terminal.line() and "second" not in terminal.received
    terminal.wait_for("second")
    may_end.set()
    thread.join()
    assert terminal.line() == ""


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_while_the_line_shows_has_its_own(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal.file)
    reader, writer = os.pipe()
    with progress.shown("parent"):
        terminal.wait_for("parent")
        child = os.fork()
    if not child:
        with progress.shown("child"):
            os.read(reader, 1)
        os._exit(0)
    try:
        terminal.wait_for("child")
    finally:
        os.write(writer, b"x")
        assert os.waitpid(child, 0)[1] == 0
        os.close(reader), os.close(writer)
    assert terminal.line() == ""


def test_the_command_line_shows_the_same_line(terminal, monkeypatch, tmp_path):
    from hlow.cli.compile import compile_command

    (path := tmp_path / "program.hlo").write_text(PROGRAM)
    compile_on(
        terminal,
        monkeypatch,
        lambda options: terminal.wait_for("s: scheduling"),
        lambda: compile_command.main([str(path)], standalone_mode=False),
    )
    terminal.wait_for("\rcompiled for cpu")
