"""The limits of a container, read from its cgroup files."""

import pytest

from ddpdoctor.runner import machine


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job\n",
            "sys/fs/cgroup/pod/cpu.max": "50000 100000",
            "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/job/memory.max": str(1 << 28),
        },
        {
            "proc/self/cgroup": "4:memory:/job\n3:cpu,cpuacct:/job\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": str(1 << 28),
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits(job, files):
    for name, text in files.items():
        job.write(name, text)
    assert machine.usable_cpus(job.folder)[0] == 1
    assert machine.memory(job.folder)[::2] == (1 << 28, "cgroup limit")
