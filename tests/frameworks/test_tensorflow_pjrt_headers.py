"""The JAX plug-in's tables, structures and numbers, against PJRT's headers, which TensorFlow's wheel has.

A C++ compiler works out the layouts. JAX is not installed beside TensorFlow, so mocks stand for it.
"""

import ctypes
import importlib
import importlib.util
import pkgutil
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest

import hlow
from hlow.kernel.ir import POINTER
from hlow.kernel.structs import Inline, Struct

INCLUDE = Path(importlib.util.find_spec("tensorflow").origin).with_name("include")
HEADERS = [
    "xla/backends/profiler/plugin/profiler_c_api.h",
    *(f"xla/pjrt/c/pjrt_c_api{x}.h" for x in ("", "_layouts_extension", "_shardings_extension")),
    "xla/pjrt/c/pjrt_c_api_profiler_extension.h",
]
PACKAGE = "hlow.frameworks.jax.pjrt"

# The slots and structures whose names are not those of the headers.
FULL_NAMES = {
    "Layout_Destroy": "Layouts_MemoryLayout_Destroy",
    "Layout_Serialize": "Layouts_MemoryLayout_Serialize",
    "Client_DefaultLayout": "Layouts_PJRT_Client_GetDefaultLayout",
    "Buffer_Layout": "Layouts_PJRT_Buffer_MemoryLayout",
    "Topology_DefaultLayout": "Layouts_PJRT_Topology_GetDefaultLayout",
    "Executable_OutputLayouts": "Layouts_PJRT_Executable_GetOutputLayouts",
    "Executable_ParameterLayouts": "Layouts_PJRT_Executable_GetParameterLayouts",
    "Executable_ParameterShardings": "Shardings_PJRT_Executable_ParameterShardings",
    "Executable_OutputShardings": "Shardings_PJRT_Executable_OutputShardings",
}
STANDS_FOR = {
    "OnReadyArgs": ["Event_OnReady_Args"],
    "CreateClientArgs": ["Client_Create_Args"],
    "TrackingEventArgs": ["Device_CreateAsyncTrackingEvent_Args"],
    "LookupDeviceArgs": ["Client_LookupDevice_Args"],
    "DefaultAssignmentArgs": ["Client_DefaultDeviceAssignment_Args"],
    "DefaultLayoutArgs": ["Layouts_PJRT_Client_GetDefaultLayout_Args"],
    "CompileArgs": ["Client_Compile_Args"],
    "ProgramCode": ["Program"],
    "ExecuteArgs": ["LoadedExecutable_Execute_Args"],
    "FromHostArgs": ["Client_BufferFromHostBuffer_Args"],
    "CreateViewArgs": ["Client_CreateViewOfDeviceBuffer_Args"],
    "MemoryLayout": ["Buffer_MemoryLayout"],
    "ToHostArgs": ["Buffer_ToHostBuffer_Args"],
    "CopyToDeviceArgs": ["Buffer_CopyToDevice_Args"],
    "CopyToMemoryArgs": ["Buffer_CopyToMemory_Args"],
    "ProfilerStartArgs": ["Profiler_Start_Args", "Profiler_Stop_Args", "Profiler_Destroy_Args"],
}
# Pairs that one class or one function serves, though their fields have other names.
ALIKE = {
    "Client_LookupAddressableDevice_Args": "Client_LookupDevice_Args",
    "Executable_GetCompileOptions_Args": "Executable_Serialize_Args",
    **{f"Profiler_Error_{x}_Args": f"Error_{x}_Args" for x in ("Destroy", "Message", "GetCode")},
}


class Member(NamedTuple):
    offset: int
    size: int
    is_pointer: bool


def member_names(body):
    for declaration in re.sub(r"union \{|\}", "", body).split(";")[:-1]:
        if slot := re.search(r"_PJRT_API_STRUCT_FIELD\(\s*(\w+)\)", declaration):
            yield slot[1]
        elif found := re.search(r"\(\*\s*(\w+)\)\s*\(|(\w+)\s*$", declaration):
            yield found[1] or found[2]


@pytest.fixture(scope="module")
def header(tmp_path_factory):
    """Structures and numbers, by their names without `PJRT_` or `PLUGIN_`."""
    text = re.sub(r"//.*|/\*[\s\S]*?\*/", "", "".join((INCLUDE / name).read_text() for name in HEADERS))
    lines = []
    for name, body in re.findall(r"struct (\w+) \{(.*?)\n\}", text, re.DOTALL):
        members = list(member_names(body))
        if "tiled" in members:
            members += ["tiled.minor_to_major", "tiled.num_tiles"]
        lines += [f"MEMBER({name}, {member})" for member in members]
    enumerators = re.findall(
        r"(\w+)(?: = [^,]+)?,", ",".join(re.findall(r"typedef enum.*?\{(.*?)\}", text, re.DOTALL)) + ","
    )
    lines += [f"NUMBER({name})" for name in [*enumerators, "PJRT_API_MAJOR", "PJRT_API_MINOR"]]
    folder = tmp_path_factory.mktemp("pjrt")
    (folder / "layouts.cc").write_text(
        "".join(f"#include <{name}>\n" for name in ["cstdio", "type_traits", *HEADERS])
        + '#define MEMBER(s, m) printf(#s " " #m " %zu %zu %d\\n", offsetof(s, m), sizeof(s().m), '
        "std::is_pointer<decltype(s().m)>::value);\n"
        '#define NUMBER(n) printf(#n " %d\\n", (int)n);\n'
        "int main() {\n" + "\n".join(lines) + "\n}\n"
    )
    subprocess.run(["c++", "-w", f"-I{INCLUDE}", "layouts.cc", "-o", "layouts"], cwd=folder, check=True)
    structs, numbers = defaultdict(dict), {}
    for line in subprocess.check_output(folder / "layouts", text=True).splitlines():
        name, *words = line.partition("_")[2].split()
        if len(words) == 1:
            numbers[name] = int(words[0])
        else:
            structs[name][words[0].removeprefix("tiled.")] = Member(*map(int, words[1:]))
    return SimpleNamespace(structs=dict(structs), numbers=numbers)


@pytest.fixture(scope="module")
def plugin():
    """Its modules, by name."""
    with pytest.MonkeyPatch.context() as patch:
        if not importlib.util.find_spec("jax"):
            for name in "jax", "jaxlib", "jaxlib.mlir", "jaxlib.mlir.dialects":
                patch.setitem(sys.modules, name, mock.MagicMock())
            patch.setattr(f"{PACKAGE}.patches.join_tools", lambda *_: None)
        folder = importlib.import_module(PACKAGE).__path__
        names = [each.name for each in pkgutil.walk_packages(folder, f"{PACKAGE}.")]
        found = {name.removeprefix(f"{PACKAGE}.").replace(".", "_"): name for name in names}
        modules = SimpleNamespace(**{key: importlib.import_module(name) for key, name in found.items()})
        modules.api._capsule()
    return modules


def arguments_of(header, slot):
    return header.structs[f"{FULL_NAMES.get(slot, slot)}_Args"]


def test_the_headers_are_of_the_version_that_we_claim_or_add_to_it(header, plugin):
    major, minor = plugin.slot_names.VERSION
    assert major == header.numbers["API_MAJOR"] and minor <= header.numbers["API_MINOR"]
    if minor == header.numbers["API_MINOR"]:
        assert len(header.structs["Api"]) == 3 + len(plugin.slot_names.API_SLOTS)


def test_each_table_has_each_slot_where_jax_looks_for_it(header, plugin):
    table, names, structs = plugin.table, plugin.slot_names, header.structs

    def read(address, member):
        return int.from_bytes(ctypes.string_at(address + member.offset, member.size), sys.byteorder)

    def check(address, struct, slots):
        """`slots` gives the header's name for each of ours."""
        for slot, name in slots.items():
            assert [read(address, struct[name])] == table._addresses([names.SLOTS[slot]]), slot
        assert ctypes.c_size_t.from_address(address).value == struct[name].offset + 8

    def full(slots):
        return {slot: f"PJRT_{FULL_NAMES.get(slot, slot)}" for slot in slots}

    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    api = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(plugin.api._capsule(), b"pjrt_c_api")
    check(api, structs["Api"], full(names.API_SLOTS))
    version = api + structs["Api"]["pjrt_api_version"].offset
    claimed = [read(version, structs["Api_Version"][f"{x}_version"]) for x in ("major", "minor")]
    assert claimed == list(names.VERSION)

    extensions, address = {}, read(api, structs["Api"]["extension_start"])
    kinds = {
        n: name.removeprefix("Extension_Type_")
        for name, n in header.numbers.items()
        if "Extension_Type" in name
    }
    while address:
        extensions[read(address, structs["Extension_Base"]["type"])] = address
        address = read(address, structs["Extension_Base"]["next"])
    for kind, slots in names.EXTENSION_SLOTS.items():
        check(extensions.pop(kind), structs[f"{kinds[kind]}_Extension"], full(slots))
    profiler = read(
        extensions.pop(header.numbers["Extension_Type_Profiler"]),
        structs["Profiler_Extension"]["profiler_api"],
    )
    snake = {
        x: re.sub("(?<=[a-z])([A-Z])", r"_\1", x.removeprefix("Profiler_")).lower()
        for x in names.PROFILER_SLOTS
    }
    check(profiler, structs["Profiler_Api"], snake)
    assert not extensions

    for address, kind, functions, sized in [
        (table._error_functions(), "Error", plugin.abi.ERROR_FUNCTIONS, "instance_size"),
        (table.memory_functions(), "Memory", plugin.abi.MEMORY_FUNCTIONS, "instance_struct_size"),
    ]:
        struct = structs[f"{kind}_FunctionTable"]
        members = list(struct.items())[3:]
        assert [read(address, member) for _, member in members] == table._addresses(functions)
        assert all(ours.split("_")[-1].rstrip("s") in name for ours, (name, _) in zip(functions, members))
        assert (read(address, struct[sized]), read(address, struct["extension_start"])) == (8, 0)


def test_every_structure_has_the_fields_of_the_header(header, plugin):
    by_name = {name.replace("_", ""): name for name in header.structs}
    classes = {
        each
        for module in vars(plugin).values()
        for each in vars(module).values()
        if isinstance(each, type) and issubclass(each, Struct) and each.__module__.startswith(PACKAGE)
    }
    ours_alone = {each for each in classes if each.__module__ == plugin.abi.__name__}
    for each in classes - ours_alone - {plugin.arguments.HandleArgs, plugin.arguments.QueryArgs}:
        for name in STANDS_FOR.get(each.__name__) or [by_name[each.__name__]]:
            struct = header.structs[name]
            for field_name, field in each.FIELDS.items():
                member = list(struct.values())[2] if field_name == "handle" else struct[field_name]
                found = field.offset, field.type.nbytes, field.type == POINTER
                assert not isinstance(field, Inline) and found == member, f"{name}.{field_name}"
    for one, other in ALIKE.items():
        assert list(header.structs[one].values()) == list(header.structs[other].values())


def test_numbers(header, plugin):
    numbers = header.numbers
    assert [numbers[f"Buffer_Type_{x.upper()}"] for x in plugin.abi.ELEMENT_TYPES] == [
        *range(len(plugin.abi.ELEMENT_TYPES))
    ]
    assert all(numbers[f"Error_Code_{code.name}"] == code for code in plugin.abi.ErrorCode)
    assert numbers["NamedValue_kFloat"] == plugin.tools_analysis._FLOAT
    assert numbers["NamedValue_kInt64List"] == plugin.api._INTEGER_LIST
    assert sum(header.structs["NamedValue"]["value_size"][:2]) == plugin.api._NAMED_VALUE_BYTES
    assert numbers["Buffer_MemoryLayout_Type_Tiled"] == 0
    semantics = {name: n for name, n in numbers.items() if name.startswith("HostBufferSemantics")}
    assert all(("ZeroCopy" in name) == (n >= plugin.buffers._ZERO_COPY) for name, n in semantics.items())


def test_every_fixed_reply_fills_the_end_of_its_structure(header, plugin, monkeypatch):
    """A reply is only words, so check how many there are, and which of them are addresses."""
    replies = {slot: (field.offset, words) for slot, (field, words) in plugin.api._replies().items()}
    reply, start = plugin.table.Replier.reply, plugin.arguments.QueryArgs.answer.offset

    def recorded(replier, answers):
        replies.update({slot: (start, words) for slot, words in answers.items()})
        return reply(replier, answers)

    def compiled(asked):
        program = hlow.compile("HloModule m\nENTRY e {\n ROOT x = f32[2,3] parameter(0)\n}")
        traits = plugin.traits.from_stored(plugin.traits.of(""))
        return plugin.compiling.Compilation(program, None, "digest", traits, [], [b"sharding"], [b"sharding"])

    monkeypatch.setattr(plugin.table.Replier, "reply", recorded)
    jax_says = {"cpu_device_count": 1, "assignment_in": (1, 1, None), "serialised_assignment": b"devices"}
    monkeypatch.setattr(plugin.processes, "joined", lambda *_: plugin.processes.World(0, [1], 1))
    for name, value in jax_says.items():
        monkeypatch.setattr(plugin.client.internals, name, lambda *_, value=value: value)
    monkeypatch.setattr(plugin.compiler_options, "dump_flags_in", lambda options: {})
    client = plugin.client.Client().handle
    plugin.programs.load(client, b"", b"", compiled)
    asking = plugin.tools_topology.ClientTopologyDescriptionArgs.ctype()(handle=client)
    plugin.tools_topology.HANDLERS["Client_TopologyDescription"](ctypes.addressof(asking))
    layout = plugin.layouts.handle((0, 1))
    values = plugin.table.words_at(layout + plugin.abi.Reply.values.offset)
    replies["Layout_Serialize"] = start, values[: plugin.abi.Reply.at(layout).length]

    assert len(replies) > 50
    for slot, (offset, words) in replies.items():
        members = [x for x in arguments_of(header, slot).values() if x.offset >= offset]
        if words:
            assert [x.offset for x in members] == list(range(offset, offset + 8 * len(words), 8)), slot
        for word, member in zip(words, members):
            assert not word or slot == "Memory_Kind_Id" or member.is_pointer == (word > 1 << 16), slot


def test_native_slots_answer_after_a_handle(header, plugin):
    query, names = plugin.arguments.QueryArgs, plugin.slot_names
    for slot in filter(names.is_about_a_replier, names.SLOTS):
        assert list(arguments_of(header, slot).values())[2] == (query.handle.offset, 8, True), slot
    native = plugin.native_slots._writers(*[mock.MagicMock()] * 3)
    with_own_class = {name for names in STANDS_FOR.values() for name in names}
    for slot in native:
        if f"{FULL_NAMES.get(slot, slot)}_Args" not in with_own_class and slot != "Layout_Serialize":
            is_array = slot in ("Error_Message", "Buffer_Dimensions", "Buffer_UnpaddedDimensions")
            offsets = [x.offset for x in arguments_of(header, slot).values()][2:]
            assert offsets == [field.offset for field in query.FIELDS.values()][: len(offsets)], slot
            assert (len(offsets) == 3) == is_array, slot
