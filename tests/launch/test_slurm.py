"""A real Slurm of one node, in a network namespace of its own."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks.postgres import Postgres
from tests.hosts import hosts
from tests.support import ROOT, needed, wait_for

pytestmark = pytest.mark.processes
CONFIG = """
ClusterName=test
SlurmctldHost={name}({address})
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MpiDefault=none
NodeName=node NodeHostname={name} NodeAddr={address} CPUs=16 RealMemory=64000
PartitionName=all Nodes=node Default=YES
"""
CODE = """
import os, time
def train(run, x):
    print(os.environ["SLURM_JOB_ID"], file=open("began", "a"))
    while not os.path.exists("go"):
        time.sleep(0.1)
    return x
"""


@pytest.fixture
def slurm(project):
    needed(shutil.which("sbatch"), "Slurm")
    with tempfile.TemporaryDirectory() as short, hosts(1) as (host,):  # a socket's path is short
        (folder := Path(short)).joinpath("spool").mkdir()
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which it then never uses
        name = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(
            CONFIG.format(name=name, address=host.address, folder=folder)
        )
        path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}:/usr/sbin"
        env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": path}

        def run(*words):
            words = [*host.prefix, *words]
            return subprocess.run(
                words, env=env, cwd=project.folder, capture_output=True, text=True
            ).stdout

        for daemon in (["slurmctld"], ["slurmd", "-N", "node"]):
            project.started.append(subprocess.Popen([*host.prefix, *daemon, "-D"], env=env))
        wait_for(lambda: "idle" in run("sinfo"), 30)
        with Postgres(host.address, host.prefix) as server:
            run.host, run.env, run.storage = host, env, server.url()
            yield run


@pytest.mark.slow
def test_a_task_that_runs_out_of_time_queues_only_itself_again(project, slurm):
    project.write(CODE, storage=slurm.storage, metric=None, trials=2)
    script = (ROOT / "examples/slurm_array.sh").read_text().replace("#SBATCH --gpus", "# ")
    (project.folder / "job.sh").write_text(script)
    job = slurm("sbatch", "--parsable", "--array=1-2", "job.sh", "study.yaml").strip()
    wait_for(lambda: len(project.lines("began")) == 2)
    assert job in project.lines("began")  # the last task has the array's own id
    slurm("scancel", "--batch", "--signal=USR1", f"{job}_2")
    wait_for(lambda: "2 PENDING" in slurm("squeue", "-hro", "%K %T"))
    assert "1 RUNNING" in slurm("squeue", "-hro", "%K %T")
    (project.folder / "go").touch()
    wait_for(lambda: "(2 complete)" in slurm("python", "-m", "trialwatch", "status", "study.yaml"))


@pytest.mark.slow
def test_a_dask_job_that_ends_is_replaced(project, slurm):
    cluster = {
        "name": "dask_jobqueue:SLURMCluster",
        "cores": 1,
        "memory": "2GB",
        "interface": "eth0",
    }
    project.write(CODE, storage=slurm.storage, metric=None, cluster=cluster)
    launch = project.start(prefix=slurm.host.prefix, env=slurm.env)
    slurm("scancel", *wait_for(lambda: project.lines("began")))
    wait_for(lambda: len(set(project.lines("began"))) == 2, 60)
    (project.folder / "go").touch()
    assert "(3 complete)" in project.finish(launch).stdout
    wait_for(lambda: not slurm("squeue", "-h"))


@pytest.mark.slow
def test_the_slurm_script_queues_itself_again_at_the_time_limit(project):
    """With a stand-in for scontrol."""
    code = """
    import os, time
    def train(run, x):
        if not os.path.exists("requeued"):
            open("began", "w").close()
            time.sleep(1000)
        return x
    """
    project.write(code, trials=1)
    (project.folder / "scontrol").write_text('#!/bin/sh\necho "$@" > requeued')
    (project.folder / "scontrol").chmod(0o755)
    path = f"{project.folder}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"

    def job(blow=None):
        (project.folder / "began").unlink(missing_ok=True)
        script = [ROOT / "examples/slurm_array.sh", "study.yaml"]
        env = os.environ | {"PATH": path, "SLURM_JOB_ID": "77"}
        project.started.append(process := subprocess.Popen(script, cwd=project.folder, env=env))
        if blow:
            wait_for((project.folder / "began").exists)
            process.send_signal(blow)
        return process.wait(60), project.states(), project.lines("requeued")

    assert job(signal.SIGTERM) == (143, {"WAITING": 1}, [])
    assert job(signal.SIGUSR1) == (143, {"WAITING": 1}, ["requeue 77"])
    assert job() == (0, {"COMPLETE": 1}, ["requeue 77"])
