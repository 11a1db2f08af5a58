"""The limits of control groups, in folders that are laid out as the kernel's are."""

import pytest

from mcore_bridge.transfer import cgroups, memory

MIB, UNLIMITED = 1 << 20, 9223372036854771712
JOB, TASK = "slurm/uid_7/job_42", "slurm/uid_7/job_42/step_0/task_0"
V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"


@pytest.fixture
def room(tmp_path, monkeypatch):
    """`machine_bytes()` in MiB, for a process that holds 10 of them."""
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(memory, "used_bytes", lambda: 10 * MIB)

    def measure(membership, system, files, root="/"):
        (tmp_path / "cgroup").write_text(f"5:cpu,cpuacct:/elsewhere\n{membership}\n")
        mounts = ["22 1 8:1 / / rw - ext4 /dev/sda1 rw", rf"40 22 0:36 {root} {tmp_path}/c\040g rw shared:9 - {system}"]
        (tmp_path / "mountinfo").write_text("\n".join(mounts) + "\n")
        for name, content in files.items():
            (tmp_path / "c g" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "c g" / name).write_text(f"{content}\n")
        return memory.machine_bytes() // MIB

    return measure


@pytest.mark.parametrize("limited", [JOB, TASK, "."])
def test_the_limit_of_the_own_group_or_of_any_ancestor_holds(room, limited):
    def files(name, none):
        return {f"{group}/{name}": 64 * MIB if group == limited else none for group in (JOB, TASK, ".")}

    assert room(f"4:memory:/{TASK}", V1, files("memory.limit_in_bytes", UNLIMITED)) == 64
    assert room(f"0::/{TASK}", V2, files("memory.max", "max")) == 64


def test_another_jobs_limit_does_not(room):
    assert room(f"0::/{TASK}", V2, {"slurm/uid_7/job_43/memory.max": MIB, f"{JOB}/memory.max": 64 * MIB}) == 64


def test_a_container_whose_mount_starts_at_its_own_group(room):
    files = {"memory.limit_in_bytes": 64 * MIB, "inner/memory.limit_in_bytes": 48 * MIB}
    assert room("4:memory:/docker/abc", V1, files, root="/docker/abc") == 64
    assert room("4:memory:/docker/abc/inner", V1, files, root="/docker/abc") == 48
    assert room("4:memory:/", V1, files, root="/docker/abc") == 64


def test_what_the_jobs_other_processes_hold_is_not_free_but_its_cache_is(room):
    files = {f"{JOB}/memory.max": 64 * MIB, f"{JOB}/memory.stat": f"anon {30 * MIB}\nfile {30 * MIB}\nanon_thp 0"}
    assert room(f"0::/{TASK}", V2, files) == 44


def test_a_system_without_control_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path / "absent")
    assert not list(cgroups.memory_limits()) and memory.machine_bytes() > memory.used_bytes()
