"""C libraries with several functions, state, sizes that vary, and weights in a file of their own."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
from support.shipping_tools import need_target, tool

import hlow
from hlow.backends.c import data
from hlow.readers.source import Source
from hlow.readers.state import StateArray

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]
RANDOM = np.random.default_rng(0)
W = RANDOM.normal(0, 0.1, (256, 256)).astype(np.float32)
X = RANDOM.normal(0, 1, (9, 256)).astype(np.float32)
START = np.arange(256, dtype=np.float32)
STATE = StateArray.of("total", START), StateArray.of("calls", np.zeros((), np.int32))

# Its first result has the state's shape, and must not take the state's place.
ADD = """HloModule add, symbols={n:0..}, sizes={"n"}
sum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY e {
  w = f32[256,256] parameter(0)
  x = f32[$0,256] parameter(1)
  total = f32[256] parameter(2)
  calls = s32[] parameter(3)
  y = f32[$0,256] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  zero = f32[] constant(0)
  added = f32[256] reduce(y, zero), dimensions={0}, to_apply=sum
  new_total = f32[256] add(total, added)
  one = s32[] constant(1)
  new_calls = s32[] add(calls, one)
  ROOT r = (f32[256], f32[$0,256], f32[256], s32[]) tuple(total, y, new_total, new_calls)
}"""
PEEK = """ENTRY e {
  w = f32[256,256] parameter(0)
  total = f32[256] parameter(1)
  y = f32[256] dot(total, w), lhs_contracting_dims={0}, rhs_contracting_dims={0}
  ROOT r = (f32[256], f32[256]) tuple(y, total)
}"""
FIRST = """HloModule first, symbols={n:0..20,kept:0..6}, sizes={"n","kept"}
ENTRY e {
  x = s32[$0,2] parameter(0)
  count = s32[] parameter(1)
  y = s32[$1,2] set-dimension-size(x, count), dimensions={0}
  ROOT r = s32[2,$1] transpose(y), dimensions={1,0}
}"""


def model(target="cpu", weights=W, bounds=None):
    functions = {
        "add": Source("hlo", ADD, "add", (weights,), state=STATE),
        "peek": Source("hlo", PEEK, "peek", (weights.copy(),), state=STATE[:1]),
    }
    return hlow.compile(functions, target, bounds={"n": 8} if bounds is None else bounds)


MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "m.h"
#define CHECK(x) if (!(x)) return fputs(#x, stderr), 1

int main(void) {
    static float x[9 * 256], old[256], y[M_ADD_OUT1_MAX_COUNT], peeked[2][M_PEEK_OUT0_COUNT];
    char *state = malloc(M_STATE_BYTES), *branch = malloc(M_STATE_BYTES);
    char *work = malloc(M_WORKSPACE_BYTES(2));
    CHECK(fread(x, sizeof x, 1, stdin) == 1);
    memset(state, 0x55, M_STATE_BYTES);
    m_reset(state);
#ifdef M_WEIGHTS_BYTES
    CHECK(m_peek_run(state, old, work, 2) == M_NO_WEIGHTS);
    CHECK(m_open_weights("absent") == M_NO_WEIGHTS);
    CHECK(m_open_weights("main.c") == M_WRONG_WEIGHTS);
    CHECK(m_open_weights("other") == M_WRONG_WEIGHTS);
    CHECK(m_open_weights("weights") == 0);
#endif
    CHECK(m_add_run(state, M_ADD_SIZE_N_MAX + 1, x, old, y, work, 2) == M_BAD_SIZE);
    CHECK(m_add_run(state, (size_t)-1, x, old, y, work, 2) == M_BAD_SIZE);
    CHECK(m_add_run(state, 0, x, old, y, work, 2) == 0);
    y[256] = 7;
    CHECK(m_add_run(state, 1, x, old, y, work, 2) == 0 && y[256] == 7);
    memcpy(branch, state, M_STATE_BYTES);
    CHECK(m_add_run(state, 5, x + 256, old, y, work, 2) == 0);
    CHECK(m_peek_run(state, peeked[0], work, 2) == 0 && m_peek_run(branch, peeked[1], work, 2) == 0);
    CHECK(*(int32_t *)(state + M_STATE1_OFFSET) == 3 && *(int32_t *)(branch + M_STATE1_OFFSET) == 2);
    fwrite(old, sizeof old, 1, stdout), fwrite(y, sizeof old, 5, stdout);
    fwrite(peeked, sizeof peeked, 1, stdout);
    return 0;
}
"""


def run_main(*command, start=()):
    Path("main.c").write_text(MAIN)
    tool(*command, *STRICT, "-lm", "-lpthread", "-o", "main")
    found = np.frombuffer(tool(*start, "./main", input=X.tobytes()), np.float32).reshape(8, 256)
    y = X.astype(np.float64) @ W
    expected = [START + y[0], *y[1:6], (START + y[:6].sum(0)) @ W, (START + y[0]) @ W]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "target, path, compiler, start",
    [
        ("cpu", "m.o", ["cc"], []),
        ("cpu", "./m.so", ["cc"], []),
        ("aarch64", "m.a", ["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"]),
    ],
)
def test_functions_share_one_state_and_one_copy_of_the_weights(target, path, compiler, start):
    need_target("aarch64")
    model(target).save(path)
    assert W.nbytes < os.path.getsize(path) < 1.5 * W.nbytes
    run_main(*compiler, "main.c", path, start=start)


def test_weights_in_a_file_are_checked_on_opening():
    safetensors = pytest.importorskip("safetensors")
    for name, weights in ("other", -W), ("weights", W):
        model(weights=weights).save("m.o", separate_weights=True)
        os.rename("m.o.safetensors", name)
    assert os.path.getsize("m.o") < W.nbytes / 2 and os.path.getsize("weights") < 1.05 * W.nbytes
    stored = b"".join(tensor["data"] for _, tensor in safetensors.deserialize(Path("weights").read_bytes()))
    assert np.isin(W, np.frombuffer(stored, np.float32)).all()
    run_main("cc", "main.c", "m.o")


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="only x86-64 has sections for large data")
def test_large_weights_lie_where_they_part_no_code_from_its_data(monkeypatch):
    monkeypatch.setattr(data, "_LEAST_FAR_BYTES", 1000)
    monkeypatch.setattr(data, "_MOST_NEAR_BYTES", 100_000)
    model().save("m.o")
    run_main("cc", "main.c", "m.o")
    assert b".lrodata" in tool("readelf", "-SW", "main")
    need_target("aarch64")
    with pytest.raises(hlow.HlowError, match="put them in a safetensors file"):
        model("aarch64").save("arm.o")
    assert not Path("arm.h").exists()


def test_webassembly_has_state_sizes_and_a_file_of_weights():
    need_target("wasm32")
    model("wasm32").save("m.wasm", separate_weights=True)
    script = """
        const read = require("fs").readFileSync, weights = read("m.wasm.safetensors");
        const m = new WebAssembly.Instance(new WebAssembly.Module(read("m.wasm"))).exports;
        const place = (bytes) => m.memory.grow(1 + (bytes >> 16)) * 65536;
        const [file, state, work, x, old, y] =
          [weights.length, m.m_state_bytes(), m.m_workspace_bytes(), 9216, 1024, 8192].map(place);
        new Uint8Array(m.memory.buffer).set(weights, file);
        new Uint8Array(m.memory.buffer).set(read(0), x);
        m.m_reset(state);
        const statuses = [m.m_use_weights(file, weights.length)];
        for (const n of [3, 9, 1]) statuses.push(m.m_add_run(state, n, x, old, y, work, 1));
        console.log(JSON.stringify([statuses, [...new Float32Array(m.memory.buffer, state, 256)]]));"""
    statuses, total = json.loads(tool("node", "-e", script, input=X.tobytes()))
    assert statuses == [0, 0, -1_000_001, 0]
    np.testing.assert_allclose(total, START + (X[:3].sum(0) + X[0]) @ W, atol=1e-4)


def test_a_size_that_depends_on_the_data_is_returned(cli):
    Path("first.hlo").write_text(FIRST)
    assert cli("compile first.hlo --bound n=6 -o first.o")[0] == 0
    Path("main.c").write_text("""
        #include <stdio.h>
        #include "first.h"
        int main(void) {
            static char workspace[FIRST_WORKSPACE_BYTES(1)];
            int32_t x[] = {1, 2, 3, 4, 5, 6, 7, 8}, count = 3, y[FIRST_OUT0_MAX_COUNT];
            size_t kept;
            if (FIRST_SIZE_N_MAX != 6 || first_run(4, x, &count, y, &kept, workspace, 1)) return 1;
            return !fwrite(y, 4, 2 * kept, stdout);
        }""")
    tool("cc", *STRICT, "main.c", "first.o", "-o", "main")
    assert struct.unpack("6i", tool("./main")) == (1, 3, 5, 2, 4, 6)


def test_the_commands_take_such_programs(cli):
    model().save("m.hlow")
    np.save("x.npy", X[:3])
    status, printed, _ = cli("run m.hlow x.npy --function add --check")
    assert status == 0 and "f32[3,256]" in printed and "check passed" in printed
    assert "holds the functions add, peek: choose one with --function" in cli("run m.hlow")[2]
    assert "none is 'ad'" in cli("run m.hlow --function ad")[2]
    assert cli("bench m.hlow --function peek")[0] == 0
    assert cli("compile m.hlow --separate-weights -o again.hlow")[0] == 0
    assert os.path.getsize("again.hlow.safetensors") > W.nbytes
    assert cli("compile again.hlow -o m.o")[0] == 0
    run_main("cc", "main.c", "m.o")
    Path("first.hlo").write_text(FIRST)
    assert "the program has no size 'm' to bound" in cli("run first.hlo --bound m=3")[2]
    assert "symbols={" in cli("opt first.hlo --passes=")[1] and cli("opt m.hlow --function add")[0] == 0
    assert "is not NAME=N" in cli("run first.hlo --bound n")[2]


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: model(bounds={}), "n has none: pass bounds=.* or --bound n=N"),
        (lambda: model("reference"), "cannot have named functions or state or sizes that vary"),
        (lambda: hlow.compile({"a.b": PEEK, "A b": PEEK}), "would both be A_B in C"),
    ],
)
def test_what_a_library_cannot_hold(make, message):
    executable = make()
    with pytest.raises(hlow.HlowError, match=message):
        executable.save("m.o")
    assert not os.listdir()


def test_names_that_c_has_a_use_for():
    text = FIRST.replace("n:0..20", "t:0..20").replace('"n"', '"t"').replace("kept", "int")
    state = (StateArray.of("*/ double", START),)
    functions = {"reset": text, "return": Source("hlo", PEEK, "peek", (W,), state=state)}
    hlow.compile(functions).save("int.o")
    Path("main.c").write_text('#include "int.h"\nint main(void) { return INT_RESET_SIZE_T_MAX - 20; }\n')
    tool("cc", *STRICT, "main.c", "int.o", "-lm", "-lpthread", "-o", "main")
    tool("./main")
