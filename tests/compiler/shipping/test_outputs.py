"""What an output may replace, and what it is called."""

import ctypes
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.shipping_tools import tool

import hlow
from hlow.backends.cpu.backend import CpuBackend
from hlow.target import cpu
from hlow.toolchain import linking

PROGRAM = "x = f32[2] parameter(0)\nROOT y = f32[2] abs(x)\n"


@pytest.fixture(autouse=True)
def inputs(in_a_folder):
    Path("p.hlo").write_text(PROGRAM)
    np.savez("in.npz", x=np.float32([-1, 2]))


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    "command, name",
    [
        ("run p.hlo {} -o out.npz", "out.npz"),
        ("explain p.hlo {} --html out.html", "out.html"),
        ("compile p.hlo --weights {} -o out.hlow", "out.hlow"),
        ("compile p.hlo --weights {} -o out.o", "out.h"),
        ("compile p.hlo --target cuda:sm_80 --link-bitcode {} -o out.o", "out.o"),
        ("reduce p.hlo {} -o out.hlo", "out.npz"),
        ("reduce p.hlo --test {} -o out.hlo", "out.hlo"),
    ],
)
def test_no_output_replaces_an_input(cli, command, name, link):
    before = Path("in.npz").read_bytes()
    (link or shutil.copy)("in.npz", name)
    status, _, error = cli(command.format("in.npz" if link else name))
    assert (status, error) == (2, f"hlow: cannot write {name}: it is an input\n")
    assert Path(name).read_bytes() == Path("in.npz").read_bytes() == before


def test_no_output_replaces_the_program_on_standard_input():
    with open("p.hlo") as program:
        command = [sys.executable, "-m", "hlow", "run", "-", "-o", "p.hlo"]
        done = subprocess.run(command, stdin=program, capture_output=True, text=True)
    assert "it is the program" in done.stderr and Path("p.hlo").read_text() == PROGRAM


def test_a_page_may_go_among_dumps_but_replaces_none(cli):
    assert cli("compile p.hlo --dump dumps")[0] == 0
    (dumped,) = Path("dumps").glob("*/*_input.hlo")
    assert "it is an input" in cli(f"explain dumps --html {dumped}")[2]
    assert [cli("explain dumps --html dumps/page.html")[0] for _ in range(2)] == [0, 0]


def test_save_spares_the_program_but_may_renew_a_saved_file():
    with pytest.raises(hlow.HlowError, match="it is the program"):
        hlow.compile("p.hlo").save("p.hlo")
    hlow.compile("p.hlo").save("p.hlow")
    hlow.load("p.hlow", "reference").save("p.hlow")
    assert hlow.load("p.hlow")(np.float32([-1, 2])).tolist() == [1, 2]


@pytest.mark.parametrize(
    "change, is_kept",
    [
        (lambda _: b"/* A wrapper around the model compiled by hlow. */\nint classify(void);\n", True),
        (lambda ours: ours + b"int classify(void);\n", True),
        (lambda ours: ours.replace(b"#include", b"int classify(void);\n#include", 1), True),
        (lambda ours: ours, False),
        (lambda ours: ours.replace(b"\n", b"\r\n"), False),
        (lambda ours: ours[: ours.rindex(b"/*")], False),  # as version 0.1 wrote it
        (lambda ours: ours[: ours.rindex(b"/*")] + b"int classify(void);\n", True),
    ],
)
def test_only_a_header_as_hlow_wrote_it_is_replaced(cli, change, is_kept):
    assert cli("compile p.hlo -o model.o")[0] == 0
    ours = Path("model.h").read_bytes()
    Path("model.h").write_bytes(change(ours))
    assert cli("compile p.hlo -o model.a")[0] == 2 * is_kept
    assert Path("model.h").read_bytes() == (change(ours) if is_kept else ours)
    assert Path("model.a").exists() != is_kept


def test_libraries_named_in_another_script_link_together(cli):
    Path("q.hlo").write_text(PROGRAM.replace("abs", "negate"))
    assert cli("compile p.hlo -o 模型_1.a")[0] == cli("compile q.hlo -o 网络_1.a")[0] == 0
    Path("main.c").write_text("""
        #include <stdio.h>
        #include "模型_1.h"
        #include "网络_1.h"
        int main(void) {
            static char work[U6A21U578B_1_WORKSPACE_BYTES(1) + U7F51U7EDC_1_WORKSPACE_BYTES(1) + 1];
            float x[] = {-1, 2}, y[2], z[2];
            u6a21u578b_1_run(x, y, work, 1);
            u7f51u7edc_1_run(x, z, work, 1);
            printf("%g %g", y[1], z[1]);
        }""")
    tool("cc", "main.c", "模型_1.a", "网络_1.a", "-lm", "-lpthread")
    assert tool("./a.out") == b"2 -2"


@pytest.mark.parametrize("is_loaded", [False, True])
def test_save_writes_a_library_under_a_librarys_name(is_loaded):
    executable = hlow.compile(PROGRAM)
    if is_loaded:
        executable.save("p.hlow")
        executable = hlow.load("p.hlow")
    executable.save(Path("model.so"))
    x, y, workspace = np.float32([-1, 2]), np.zeros(2, np.float32), np.zeros(1 << 16, np.uint8)
    run = ctypes.CDLL(os.path.abspath("model.so")).model_run
    assert run(x.ctypes, y.ctypes, workspace.ctypes, 1) == 0 and y.tolist() == [1, 2]
    assert "int model_run(" in Path("model.h").read_text()


def test_an_archive_for_macos_links(cli, monkeypatch):
    mac = replace(cpu.host(), triple="arm64-apple-macosx12.0", chip="apple-m1", features=frozenset({"neon"}))
    monkeypatch.setattr(CpuBackend, "machine", replace(mac, vector_bytes=16))
    assert cli("compile p.hlo --freestanding -o model.a")[0] == 0
    linker = linking.find_lld(mac).replace("ld.lld", "ld64.lld")
    platform = ["-arch", "arm64", "-platform_version", "macos", "12.0", "12.0"]
    tool(linker, *platform, "-dylib", "-u", "_model_run", "model.a", "-o", "model.dylib")
    assert b"_model_run\0" in Path("model.dylib").read_bytes()
