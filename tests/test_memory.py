"""The limits that a container, a job or a device sets."""

import types

import jax
import psutil
import pytest

from jaxgibbs._core import _device, _memory

MB = 2**20


@pytest.fixture(autouse=True)
def groups(tmp_path, monkeypatch):
    monkeypatch.setattr(_memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(_memory, "_CONTROL_GROUPS", tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    "files",
    [
        {
            "own": "0::/job/step",
            "job/step/memory.max": "max",
            "job/step/memory.current": 1,
            "job/memory.max": 100 * MB,
            "job/memory.current": 90 * MB,
            "job/memory.stat": f"anon 5\nactive_file {10 * MB}\ninactive_file {30 * MB}",
        },
        {
            "own": "5:cpu:/\n4:memory:/docker/unseen\n0::/",
            "memory/memory.limit_in_bytes": 60 * MB,
            "memory/memory.usage_in_bytes": 20 * MB,
            "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {10 * MB}",
        },
    ],
    ids=["a job in version 2", "a container in version 1"],
)
def test_a_control_groups_limit_holds_and_its_file_cache_is_free(groups, files):
    groups(files)
    assert _memory.usable_bytes() == 0.8 * 50 * MB
    with pytest.raises(MemoryError, match=r"0\.04 GB can be used"):
        _memory.require(41 * MB, "This", "")


def test_a_slurm_request_holds(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", str(psutil.Process().memory_info().rss // MB // 2 + 50))
    assert 40 * MB < _memory.usable_bytes() < 120 * MB


@pytest.mark.skipif(not psutil.LINUX, reason="other systems do not enforce it")
def test_a_ulimit_holds(monkeypatch):
    limit = psutil.Process().memory_info().vms + 300 * MB
    limits = {psutil.RLIMIT_AS: (limit, limit), psutil.RLIMIT_DATA: (psutil.RLIM_INFINITY,) * 2}
    monkeypatch.setattr(psutil.Process, "rlimit", lambda self, kind: limits[kind])
    assert 100 * MB < _memory.usable_bytes() < 400 * MB


@pytest.mark.parametrize(
    ("stats", "megabytes"),
    [
        ({"bytes_limit": 30 * MB, "bytes_in_use": 10 * MB}, 20),
        ({"bytes_limit": 0, "bytes_in_use": 10 * MB}, 50),
        ({"bytes_in_use": 10 * MB}, 50),
        (None, 50),
    ],
)
def test_the_host_stands_in_for_a_device_that_reports_no_limit(groups, stats, megabytes):
    groups({"own": "0::/", "memory.max": 50 * MB, "memory.current": 0})
    device = types.SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
    assert _memory.usable_bytes(device) == 0.8 * megabytes * MB


def test_the_default_device_is_the_one_that_is_asked(monkeypatch):
    asked, second = [], jax.devices("cpu")[1]
    monkeypatch.setattr(_memory, "usable_bytes", lambda device: asked.append(device) or 1)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for chosen in (second, "cpu"):
        with jax.default_device(chosen):
            _memory.require_on_device(0, "Nothing", "")
            assert _device.is_cpu()
    assert asked == [second, jax.devices("cpu")[0]]
