"""A real Slurm of one node, on loopback, with its own key and ports. It needs root and Debian's slurm-wlm."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack

import pytest

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "Slurm did not start"
        time.sleep(0.2)


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    host = socket.gethostname()
    if not shutil.which("slurmctld") or os.geteuid() or not socket.gethostbyname(host).startswith("127."):
        pytest.skip("needs slurm-wlm, root, and a host name on loopback")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=folder, ports=[free_port(), free_port()]))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    files = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
    munge = ["munged", "--foreground", "--force", *(f"--{option}={folder / name}" for option, name in files.items())]
    with ExitStack() as stack:
        for daemon in (munge, ["slurmctld", "-D"], ["slurmd", "-D"]):
            stack.callback(stack.enter_context(subprocess.Popen(daemon)).terminate)
            wait_until((folder / "munge.socket").exists)
        wait_until(lambda: "idle\n" in subprocess.run(["sinfo", "-ho", "%T"], capture_output=True, text=True).stdout)
        yield
