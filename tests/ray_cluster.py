"""Runs a sweep on two Ray nodes, and kills one in mid-run. Arguments: BASE_DIR, then the command.

With `--one_node` before those, there is no second node to kill.
Start it only in a network namespace that has nothing but loopback, as `test_sweeps.py` does.
"""

import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster


def has_checkpointed(process, base_dir):
    try:
        arguments = process.cmdline()
    except psutil.Error:
        return False
    is_job = "dopamine_memento.workflows.sweep.child" in arguments
    return is_job and any((base_dir / arguments[5]).glob("checkpoints/iteration-*"))


def main(base_dir, *command, one_node):
    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]
    assert socket.gethostbyname("localhost") == "127.0.0.1"
    node = {"num_cpus": 1, "memory": 3 * 10**9, "object_store_memory": 10**8}
    cluster = Cluster()
    try:
        cluster.add_node(**node, include_dashboard=False)
        command = [*command, f"--ray_address={cluster.address}"]
        if one_node:
            sys.exit(subprocess.run(command).returncode)
        doomed = psutil.Process(cluster.add_node(**node).all_processes["raylet"][0].process.pid)
        sweep = subprocess.Popen(command)
        while not any(has_checkpointed(p, Path(base_dir)) for p in doomed.children(recursive=True)):
            assert sweep.poll() is None
            time.sleep(0.1)
        for process in [doomed, *doomed.children(recursive=True)]:
            process.kill()
        sys.exit(sweep.wait())
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    one_node = sys.argv[1] == "--one_node"
    main(*sys.argv[1 + one_node :], one_node=one_node)
