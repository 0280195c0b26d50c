"""Reading how cores are arranged, from made-up machines, and the widths of launches on them."""

import os
from dataclasses import replace

import pytest

from hlow.target import cpu, topology
from hlow.target.machine import MOST_CORES, PARALLEL_CYCLES, Machine
from hlow.target.topology import Topology, from_sysctl, from_sysfs
from hlow.target.widths import launch_width

PLAIN = Machine("x86_64", "generic", frozenset(), 16, 16, cores=64)


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def cpu_files(number, siblings, sharers, size="32768K", level=3):
    files = {
        "topology/thread_siblings_list": siblings,
        **{"cache/index0/level": 1, "cache/index0/size": "32K", "cache/index0/shared_cpu_list": siblings},
        **{"cache/index3/level": level, "cache/index3/size": size, "cache/index3/shared_cpu_list": sharers},
    }
    return {f"system/cpu/cpu{number}/{name}": content for name, content in files.items()}


def test_two_sockets_with_smt_and_a_node_of_only_memory(tmp_path):
    files = {"system/cpu/online": "0-31", "system/node/node2/cpulist": ""}
    files |= {"system/node/node0/cpulist": "0-7,16-23", "system/node/node1/cpulist": "8-15,24-31"}
    for n in range(32):
        core, first = n % 16, n % 16 // 4 * 4
        files |= cpu_files(n, f"{core},{core + 16}", f"{first}-{first + 3},{first + 16}-{first + 19}")
    found = from_sysfs(write(tmp_path, files))
    assert found == Topology(32, smt_siblings=16, numa_nodes=2, shared_caches=4, shared_cache_bytes=32 << 20)
    words = "16 cores, 32 hardware threads, 4 x 32 MiB of shared cache, 2 NUMA nodes"
    assert replace(PLAIN, **found._asdict()).arrangement() == words


def test_intel_hybrid(tmp_path):
    files = {"system/cpu/online": "0-11", "cpu_core/cpus": "0-3", "cpu_atom/cpus": "4-11"}
    for n in range(12):
        files |= cpu_files(n, f"{n & ~1}-{n | 1}" if n < 4 else n, "0-11", "12288K")
    found = from_sysfs(write(tmp_path, files))
    assert found == Topology(12, smt_siblings=2, slow_cores=8, shared_cache_bytes=12 << 20)
    assert (
        replace(PLAIN, **found._asdict()).arrangement().startswith("10 cores (2 fast, 8 slow), 12 hardware")
    )


def test_arm_with_three_kinds_of_core_and_one_offline(tmp_path):
    files = {"system/cpu/online": "0-2,4-7"}
    for n, capacity in enumerate([280] * 4 + [860] * 3 + [1024]):
        files |= cpu_files(n, n, "0-3" if n < 4 else "4-7", "512K" if n < 4 else "2048K", level=2)
        files[f"system/cpu/cpu{n}/cpu_capacity"] = capacity
    expected = Topology(7, slow_cores=3, shared_caches=2, shared_cache_bytes=2 << 20)
    assert from_sysfs(write(tmp_path, files)) == expected


def test_a_cache_of_one_core_is_not_shared(tmp_path):
    files = {"system/cpu/online": "0-1"} | cpu_files(0, "0-1", "0-1") | cpu_files(1, "0-1", "0-1")
    assert from_sysfs(write(tmp_path, files)) == Topology(2, smt_siblings=1)


def test_systems_that_say_little(tmp_path):
    assert from_sysfs(tmp_path) is None and from_sysctl(lambda name: 0) is None
    files = {"system/cpu/online": "0-3", "system/cpu/cpu0/cpu_capacity": "?"}
    assert from_sysfs(write(tmp_path, files | cpu_files(0, "", "0-3", size="large"))) == Topology(4)


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (
            {"logicalcpu": 10, "physicalcpu": 10, "nperflevels": 2, "perflevel0.l2cachesize": 12 << 20}
            | {"perflevel0.logicalcpu": 8, "perflevel0.cpusperl2": 4, "perflevel1.physicalcpu": 2}
            | {"perflevel1.logicalcpu": 2, "perflevel1.cpusperl2": 2},
            Topology(10, slow_cores=2, shared_caches=3, shared_cache_bytes=12 << 20),
        ),
        (
            {"logicalcpu": 16, "physicalcpu": 8, "l3cachesize": 16 << 20, "packages": 1},
            Topology(16, smt_siblings=8, shared_cache_bytes=16 << 20),
        ),
    ],
)
def test_macs(answers, expected):
    assert from_sysctl(lambda name: answers.get(name.removeprefix("hw."), 0)) == expected


def test_the_host_has_the_cores_that_python_counts():
    assert topology.of_host().cores == os.cpu_count()


@pytest.mark.parametrize(
    ("cpus", "siblings", "kept"), [(1, 0, (2, 0)), (192, 96, (192, 96)), (384, 192, (256, 64))]
)
def test_a_machine_has_from_2_to_256_cores(monkeypatch, cpus, siblings, kept):
    monkeypatch.setattr(topology, "of_host", lambda: Topology(cpus, siblings))
    assert cpu._cores.__wrapped__()[:2] == kept


def test_width_grows_with_work_and_stops_at_the_tasks():
    widths = [launch_width(PLAIN, 1.3**n, 10_000) for n in range(80)]
    assert widths == sorted(widths) and (widths[0], widths[-1]) == (1, MOST_CORES)
    assert [launch_width(PLAIN, 1e9, tasks) for tasks in (0, 1, 5)] == [1, 1, 5]
    assert launch_width(PLAIN, 50_000, 1000) == 8


@pytest.mark.parametrize(
    "change", [{"smt_siblings": 32}, {"slow_cores": 48}, {"numa_nodes": 2}, {"shared_caches": 8}]
)
def test_weak_or_far_threads_need_more_work(change):
    machine = replace(PLAIN, **change)
    assert launch_width(machine, 400_000, 64) < launch_width(PLAIN, 400_000, 64)
    assert launch_width(machine, 1e7, 64) == 64
    assert [launch_width(machine, PARALLEL_CYCLES + n, 64) for n in (-1, 0)] == [1, 2]
