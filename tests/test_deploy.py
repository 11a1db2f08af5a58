"""The cluster jobs against the command line's exit codes. No cluster runs them."""

import os
import subprocess

import yaml

from mcore_bridge.cli import failures
from mcore_bridge.cli.parser import parse
from mcore_bridge.errors import BridgeError, LostRank, StorageError, Unreachable
from mcore_bridge.transfer.ranks import under_torchrun
from tests.support.torchrun import ROOT


def test_kubernetes_retries_only_what_may_work_the_next_time(monkeypatch):
    _, job = yaml.safe_load_all((ROOT / "deploy/convert-job.yaml").read_text())
    (container,), rules = job["spec"]["template"]["spec"]["containers"], job["spec"]["podFailurePolicy"]["rules"]
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "1"))
    assert under_torchrun() and int(os.environ["WORLD_SIZE"]) == job["spec"]["completions"]
    assert parse(container["args"]).output_dir.startswith("s3://")
    assert rules[0] == {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
    actions = {code: rule["action"] for rule in rules[1:] for code in rule["onExitCodes"]["values"]}
    errors = LostRank(), BridgeError(), StorageError("denied"), Unreachable("503"), MemoryError()
    assert [actions.get(failures.exit_code(error)) for error in errors] == ["Ignore", "FailJob", "FailJob", None, None]


def test_slurm_gives_each_task_its_cores_and_each_job_its_port(tmp_path):
    for name, script in (("scontrol", "echo node1"), ("srun", 'echo "$@"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"SLURM_JOB_NODELIST": "node1", "SLURM_NNODES": "4", "SLURM_CPUS_PER_TASK": "16"}
    variables |= {"SLURM_JOB_ID": "8150007", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", ROOT / "deploy/convert.sbatch", "a", "b"], env=variables, capture_output=True, text=True
    )
    assert done.stdout.startswith("--cpus-per-task 16 torchrun") and done.stdout.endswith("convert a b\n")
    assert "--rdzv-endpoint node1:20007 " in done.stdout
