import pytest
import torch

from runtime.resources import free_memory, usable_cores

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/app/memory.current": "100",
    "sys/fs/cgroup/pod/memory.max": "1000",
    "sys/fs/cgroup/pod/memory.current": "700",
    "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 150\nactive_file 50",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 200",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1])
def test_control_groups_limit_memory_and_cores(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(torch.device("cpu"), tmp_path) == 500
    assert usable_cores(tmp_path) == 1
