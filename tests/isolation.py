"""Runs a command with mounts of its own and a network that has only loopback."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_SET_INTERFACE_FLAGS = 0x8914  # SIOCSIFFLAGS, of netdevice(7).
_UP = 1


def isolated(*command):
    import pytest

    prefix = ["unshare", "-rnm", sys.executable, "-P", __file__]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("It needs Linux namespaces.")
    return [*prefix, *command]


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execvp(sys.argv[1], sys.argv[1:])
