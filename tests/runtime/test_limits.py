"""Control groups, on folders laid out as the kernel lays them out."""

import math

import numpy as np
import pytest

import hlow
from hlow.runtime import limits, memory, threads

V2 = "30 23 0:26 {root} {folder}/fs rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = """33 25 0:29 {root} {folder}/fs/cpuset rw - cgroup cgroup rw,cpuset
34 25 0:30 {root} {folder}/fs/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct
35 25 0:31 {root} {folder}/fs/memory rw - cgroup cgroup rw,memory
36 25 0:32 {root} {folder}/fs/unified rw - cgroup2 cgroup2 rw
"""
IN_V1 = "5:memory:/a/b\n4:cpu,cpuacct:/a/b\n3:cpuset:/\n1:name=systemd:/a\n0::/a\n"
V1_UNLIMITED = 9223372036854771712

# The process's groups, the mounts, their root and the files; then the cores and bytes allowed.
HOSTS = {
    "no cgroups": ("", "", "/", {}, math.inf, math.inf),
    "v2, unlimited": (
        "0::/a\n",
        V2,
        "/",
        {"a/cpu.max": "max 100000", "a/memory.max": "max"},
        math.inf,
        math.inf,
    ),
    "v2, own": ("0::/a/b\n", V2, "/", {"a/b/cpu.max": "250000 100000", "a/b/memory.max": "4096"}, 3, 4096),
    "v2, a stricter parent": (
        "0::/a/b\n",
        V2,
        "/",
        {
            "a/cpu.max": "50000 100000",
            "a/b/cpu.max": "400000 100000",
            "a/memory.max": "10",
            "a/b/memory.max": "20",
        },
        1,
        10,
    ),
    "v2, a sibling": ("0::/a\n", V2, "/", {"b/cpu.max": "1 1", "b/memory.max": "1"}, math.inf, math.inf),
    "v2, a namespace": ("0::/\n", V2, "/", {"cpu.max": "200000 100000", "memory.max": "64"}, 2, 64),
    "v1, nested": (
        IN_V1,
        V1,
        "/",
        {
            "cpu,cpuacct/a/cpu.cfs_quota_us": "150000",
            "cpu,cpuacct/a/cpu.cfs_period_us": "50000",
            "cpu,cpuacct/a/b/cpu.cfs_quota_us": "-1",
            "cpu,cpuacct/a/b/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/a/b/memory.limit_in_bytes": "8192",
        },
        3,
        8192,
    ),
    "v1, a container's own part": (
        IN_V1,
        V1,
        "/a",
        {
            "cpu,cpuacct/cpu.cfs_quota_us": "200000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "memory/b/memory.limit_in_bytes": "512",
        },
        2,
        512,
    ),
}


@pytest.mark.parametrize("host", HOSTS)
def test_the_strictest_group_above_the_process_sets_the_limits(host, tmp_path):
    groups, mounts, root, files, cores, nbytes = HOSTS[host]
    folder = tmp_path / "with space"
    for name, content in files.items():
        (folder / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "fs" / name).write_text(f"{content}\n")
    (tmp_path / "cgroup").write_text(groups)
    (tmp_path / "mountinfo").write_text(mounts.format(root=root, folder=str(folder).replace(" ", r"\040")))
    assert (limits.cpu_quota(tmp_path), limits.memory_limit(tmp_path)) == (cores, nbytes)


def test_the_limits_bound_threads_spares_and_programs(monkeypatch):
    monkeypatch.delenv("HLOW_THREADS", raising=False)
    monkeypatch.setattr(limits, "cpu_quota", lambda: 1)
    monkeypatch.setattr(limits, "memory_limit", lambda: 1 << 20)
    monkeypatch.setattr(memory, "physical_bytes", memory.physical_bytes.__wrapped__)
    assert threads.thread_count(None) == 1
    assert memory._Spares().limit < 1 << 20
    with pytest.raises(hlow.HlowError, match="may use only 1,048,576"):
        hlow.compile("x = f32[] parameter(0)\nROOT y = f32[300000] broadcast(x), dimensions={}")(
            np.float32(1)
        )
