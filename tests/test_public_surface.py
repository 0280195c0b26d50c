"""Pins what hlow promises. After a change that is meant, rewrite the snapshot and read its diff:

python tests/test_public_surface.py > tests/public_surface.txt
"""

import ast
import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

import hlow
from hlow import backends
from hlow.backends.gpu.arrays import DeviceArray
from hlow.backends.gpu.backend import DeviceModule
from hlow.backends.gpu.device import Entry
from hlow.backends.interface import Options
from hlow.cli import commands
from hlow.compiler.executable import Memory
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Computation, Module, Node, Op
from hlow.hlo.shapes import ArrayShape, TupleShape
from hlow.kernel.grid import GridLaunch
from hlow.kernel.ir import Block, Function, Type, Value
from hlow.target.names import Target

# These serve the compiler too, so only the members named here are public. No constructor of theirs is.
PARTLY_PUBLIC = {
    hlow.Executable: "__call__ fallbacks memory save",
    backends.LlvmDialect: "BLOCK_ID BLOCK_SCOPE CONVENTION DEVICE_SCOPE SPACES THREAD_ID TRAILER barrier "
    "block_count declared_call kernel_attributes pause render typed warp_shuffle",
    backends.If: "condition otherwise then",
    backends.Loop: "body index start step stop",
}
# Of the other classes, all is public but these, which only the compiler and the built-in back ends use.
INTERNAL = {
    backends.Backend: "follows_sizes",
    backends.Device: "is_pooled launch_within",
    backends.Gpu: "has_fma",
    backends.Machine: (
        "description has has_cheap_masks has_fma has_free_masked_loads "
        "has_slow_subnormals has_wide_second_cache lanes"
    ),
    backends.Runner: "reads_unaligned run_unchecked sized",
    backends.Signature: "describe",
    backends.Simulator: "launch_within",
}
# Objects that the API hands out. Their members are public, and their classes' names are not.
HANDED_OUT = {
    Memory: "argument_bytes result_bytes temp_bytes",
    DeviceArray: "__array__ __dlpack__ __dlpack_device__ copy dtype shape",
    Target: "chip features kind",
    Options: "cached donated observe relaxed threads tune",
    Module: "__str__ entry name",
    Computation: "nodes parameters root",
    Node: "attrs dims dtype op operands rank shape",
    Op: "name",
    ArrayShape: "dims dtype nbytes",
    TupleShape: "elements",
    DType: "name numpy",
    DeviceModule: "gpu text",
    Entry: "blocks cooperative name threads",
    GridLaunch: "blocks cooperative function shared_bytes threads",
    Function: "body name parameters",
    Block: "statements",
    Value: "args detail op type",
    Type: "bits is_float nbytes",
}


def parameters(function):
    """Without annotations, which may name internal types."""
    bare = [
        x.replace(annotation=x.empty, default=... if inspect.isfunction(x.default) else x.default)
        for x in inspect.signature(function).parameters.values()
        if x.name not in ("self", "cls")
    ]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def members(cls):
    """The names that the class itself defines, those that its constructor sets included."""
    names = {*vars(cls), *inspect.get_annotations(cls)}
    if inspect.isfunction(vars(cls).get("__init__")) and not dataclasses.is_dataclass(cls):
        names |= set(re.findall(r"\bself\.(\w+)", inspect.getsource(cls.__init__)))
    return names


def class_lines(cls, chosen):
    for name in chosen.split():
        assert name in members(cls), f"{cls.__name__} has lost {name}"
        value = getattr(cls, name, None)
        is_method = inspect.isfunction(value) or inspect.ismethod(value)
        is_abstract = getattr(value, "__isabstractmethod__", False)
        yield f"    {name}{parameters(value) if is_method else ''}{'  # abstract' * is_abstract}"


def package_lines(package):
    for name in package.__all__:
        value, title = getattr(package, name), f"{package.__name__}.{name}"
        if not inspect.isclass(value):
            yield f"def {title}{parameters(value)}"
        elif value in PARTLY_PUBLIC:
            yield f"class {title}"
            yield from class_lines(value, PARTLY_PUBLIC[value])
        else:
            bases = [x.__name__ for x in value.__bases__ if x.__name__ not in ("object", "ABC")]
            yield f"class {title}" + (f"({', '.join(bases)})" if bases else "")
            if not issubclass(value, Exception) and inspect.signature(value).parameters:
                yield f"    __init__{parameters(value)}"
            public = members(value) - set(INTERNAL.get(value, "").split())
            yield from class_lines(value, " ".join(sorted(x for x in public if x[0] != "_")))


def command_lines(command, words):
    arguments = [x for x in command.params if isinstance(x, click.Argument)]
    yield " ".join([*words, *(x.name.upper() + "..." * (x.nargs < 0) for x in arguments)])
    for option in sorted(set(command.params) - set(arguments), key=lambda x: x.opts[-1]):
        value = "" if option.is_flag else " " + "|".join(getattr(option.type, "choices", ["VALUE"]))
        yield f"    {', '.join(option.opts + option.secondary_opts)}{value}{'...' * option.multiple}"
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from command_lines(inner, [*words, name])


def surface():
    handed_out = (
        line for cls, chosen in HANDED_OUT.items() for line in (cls.__name__, *class_lines(cls, chosen))
    )
    sections = {
        "The package": package_lines(hlow),
        "For back ends": package_lines(backends),
        "Objects that these hand out, whose classes are internal": handed_out,
        "Commands": command_lines(commands, ["hlow"]),
    }
    return "\n\n".join("\n".join([f"# {title}", *lines]) for title, lines in sections.items())


def test_the_public_surface_is_the_snapshot():
    assert surface().splitlines() == Path(__file__).with_name("public_surface.txt").read_text().splitlines()


@pytest.mark.parametrize("package", [hlow, backends], ids=lambda package: package.__name__)
def test_type_checkers_see_the_public_names(package):
    imports = (x for x in ast.walk(ast.parse(inspect.getsource(package))) if isinstance(x, ast.alias))
    assert sorted(x.asname for x in imports if x.asname) == package.__all__


def test_importing_loads_nothing_else():
    script = "import sys, hlow.backends; print(*sorted(x for x in sys.modules if x[:4] in ('hlow', 'nump')))"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert loaded.split() == ["hlow", "hlow.backends", "hlow.lazy"]


if __name__ == "__main__":
    print(surface())
