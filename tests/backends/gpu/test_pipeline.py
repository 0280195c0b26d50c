"""From kernels to device binaries, with no device."""

import re
import struct

import llvmlite.binding as llvm
import numpy as np
import pytest
from support import gpu_programs as programs
from support.gpu_programs import normal

import hlow
from hlow.backends import artifact, registry
from hlow.backends.gpu import program
from hlow.backends.interface import Options
from hlow.compiler import pipeline

CUBE = "define float @cube(float %x) {\n%s = fmul float %x, %x\n%c = fmul float %s, %x\nret float %c\n}"
EM_CUDA, EM_AMDGPU = 190, 224


def built(text, target, show=(), **settings):
    """The programs, and the stages that were asked for."""
    stages = {}

    def observe(stage, make):
        if stage in show:
            stages[stage] = str(make())

    compiled = pipeline.build(text, registry.find(target, **settings), Options(observe=observe))
    return artifact.unpack(compiled.artifact, program.STORED_CLASSES), stages


def elf_machine(binary):
    assert binary[:4] == b"\x7fELF"
    return struct.unpack_from("<H", binary, 18)[0]


def test_each_step_can_be_shown():
    (only,), stages = built(programs.TOTAL, "cuda:sm_80", registry.backend_class("cuda").stages)
    assert list(stages) == ["plan", "kernels", "llvm", "linked", "asm", "embedded", "launches"]
    assert stages["llvm"].startswith("; kind cuda, triple nvptx64-nvidia-cuda, chip sm_80, features +ptx70")
    assert ".target sm_80" in stages["asm"] and only.binary.decode() == stages["asm"]
    assert f"{len(only.binary)} bytes of text" in stages["embedded"]
    assert re.fullmatch(r"cooperative launch \w+<<<\d+, \d+>>>\(.*argument0.*\)", stages["launches"])


def test_ptx_rounds_each_operation_once():
    text = programs.module(
        """x = f32[9] parameter(0) y = f32[9] parameter(1) p = f32[9] multiply(x, y) s = f32[9] add(p, x)
        q = f32[9] divide(s, y) ROOT r = f32[9] sqrt(q)"""
    )
    (only,), _ = built(text, "cuda:sm_90")
    arithmetic = set(re.findall(r"\b(?:add|mul|fma|mad|div|sqrt)[.\w]*\.f32", only.binary.decode()))
    assert arithmetic == {"add.rn.f32", "mul.rn.f32", "div.rn.f32", "sqrt.rn.f32"}


def test_a_module_holds_a_binary_for_each_chip():
    cubins, _ = built(programs.LAYERS, "cuda:sm_80,sm_90+cubin")
    assert [(each.chip, elf_machine(each.binary)) for each in cubins] == [
        ("sm_80", EM_CUDA),
        ("sm_90", EM_CUDA),
    ]
    objects, _ = built(programs.TOTAL, "rocm:gfx90a,gfx942,gfx1100")
    for each in objects:
        assert elf_machine(each.binary) == EM_AMDGPU and f"amdhsa--{each.chip}".encode() in each.binary
        assert all(f"{entry.name}.kd".encode() in each.binary for entry in each.entries)


@pytest.mark.parametrize(
    ("target", "present", "chosen"),
    [
        ("cuda:sm_70,sm_90,sm_80", "sm_86", "sm_80"),
        ("cuda:sm_70,sm_90,sm_80", "sm_120", "sm_90"),
        ("cuda:sm_80,sm_86+cubin", "sm_89", "sm_86"),
        ("cuda:sm_80,sm_86+cubin", "sm_90", None),
        ("cuda:sm_90", "sm_80", None),
        ("rocm:gfx90a,gfx942", "gfx90a", "gfx90a"),
        ("rocm:gfx90a,gfx942", "gfx1100", None),
    ],
)
def test_the_best_match_is_loaded(target, present, chosen, monkeypatch):
    backend, loaded = registry.find(target), []
    device = registry.find(f"{backend.target.kind}:{present}+sim").open_device()
    monkeypatch.setattr(backend, "open_device", lambda: device)
    monkeypatch.setattr(backend, "serialise", lambda module: module.gpu.chip.encode())
    monkeypatch.setattr(device, "load", lambda binary, entries: loaded.append(binary.decode()))
    compiled = pipeline.build(programs.SQUARE, backend, Options())
    if chosen:
        pipeline.loaded(compiled, backend, Options())
        assert loaded == [chosen]
    else:
        with pytest.raises(hlow.HlowError, match=f"cannot run on .*compile for .*:{present}"):
            pipeline.loaded(compiled, backend, Options())


@pytest.mark.parametrize(
    ("target", "function", "instruction"),
    [("cuda:sm_90+cubin", "__nv_erfinv", "fma.rn.f64"), ("rocm:gfx1100", "__ocml_erfinv_f64", "v_fma_f64")],
)
def test_the_vendors_library_is_linked_when_it_is_called(target, function, instruction):
    (only,), stages = built(programs.applying(function, "f64"), target, ["llvm", "linked", "asm"])
    assert re.search(f"declare double @{function}", stages["llvm"])
    assert re.search(f"define internal .*@{function}", stages["linked"]) and "cbrt" not in stages["linked"]
    assert instruction in stages["asm"] and elf_machine(only.binary)


def test_a_users_bitcode_runs(tmp_path):
    (path := tmp_path / "cube.bc").write_bytes(llvm.parse_assembly(CUBE).as_bitcode())
    run, x = hlow.compile(programs.applying("cube"), "rocm:gfx942+sim", link_bitcode=path), normal(300)
    np.testing.assert_array_equal(run(x), x * x * x)
    before = registry.find("cuda", link_bitcode=path).fingerprint()
    path.write_text(CUBE.replace("fmul", "fadd"))
    assert registry.find("cuda", link_bitcode=path).fingerprint() != before


def calling(callee):
    return f"declare float @{callee}(float)\ndefine float @cube(float %x) {{\n%y = call float @{callee}(float %x)\nret float %y\n}}"  # noqa: E501


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read the bitcode .*cube.bc"),
        ("BC\xc0\xde and no more", "cube.bc is neither LLVM bitcode nor LLVM text"),
        (CUBE.replace("float", "double"), r"cube is double \(double\) in .* called as float \(float\)"),
        ('target triple = "x86_64-linux-gnu"\n' + CUBE, "is for x86_64"),
        (calling("elsewhere"), "no bitcode for cuda:sm_80 defines elsewhere"),
        (calling("llvm.sin.f32"), "cannot make code for cuda:sm_80: LLVM ERROR"),  # would end the process
    ],
    ids=["missing", "cut", "type", "triple", "undefined", "fatal"],
)
def test_bad_bitcode_is_refused(content, message, tmp_path):
    path = tmp_path / "cube.bc"
    if content:
        path.write_bytes(content.encode("latin-1"))
    with pytest.raises(hlow.HlowError, match=message):
        built(programs.applying("cube"), "cuda:sm_80", link_bitcode=[path])


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("cuda:sm_12", {}, "unknown cuda chip 'sm_12'; known: sm_70"),
        ("rocm:gfx942,sm_80", {}, "unknown rocm chip 'sm_80'"),
        ("cuda:sm_80,", {}, "a chip's name is missing"),
        ("cuda:sm_80+check", {}, r"add \+sim"),
        ("opencl+sim", {}, r"unknown feature \+sim"),
        ("opencl:no such device", {}, "the devices are .*Portable"),
        ("opencl", {"device": 99}, "has no device 99"),
        ("cuda", {"device": -1}, "must be a number"),
        ("cuda", {"link_bitcode": 3}, "takes paths"),
    ],
)
def test_bad_targets_are_refused(target, settings, message):
    with pytest.raises(hlow.HlowError, match=message):
        hlow.compile(programs.SQUARE, target, **settings)


def test_a_missing_tool_is_named(monkeypatch, tmp_path):
    for variable in ("PATH", "ROCM_PATH", "HIP_DEVICE_LIB_PATH"):
        monkeypatch.setenv(variable, str(tmp_path))
    with pytest.raises(hlow.HlowError, match="needs the linker ld.lld"):
        built(programs.SQUARE, "rocm:gfx942")
    with pytest.raises(hlow.HlowError, match="no ocml.bc .* install rocm-device-libs"):
        built(programs.applying("__ocml_cbrt_f32"), "rocm:gfx942")


@pytest.mark.parametrize("kind", ["cuda", "rocm"])
def test_it_runs_here_or_says_why_not(kind):
    row, x = next(iter(registry.backend_class(kind).survey(kind))), normal(1000)
    if row.runs:
        np.testing.assert_array_equal(hlow.compile(programs.SQUARE, kind)(x), x * x)
    else:
        with pytest.raises(hlow.HlowError, match="driver|HIP runtime|GPU is visible") as error:
            hlow.compile(programs.SQUARE, kind)
        assert row.note in str(error.value)
