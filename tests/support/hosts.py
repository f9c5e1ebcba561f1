"""Two hosts, as network namespaces joined by veth."""

import contextlib
import os
import subprocess

from support.waiting import wait_until

ADDRESSES = "10.213.0.1", "10.213.0.2"


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def two_hosts(folder):
    """Gives the command that runs a program on the first, and the variables that mpiexec needs."""
    names = [f"firstword-{os.getpid()}-{address}" for address in ADDRESSES]
    shell = folder / "ssh"
    shell.write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nhost=$1; shift\n'
        f'exec ip netns exec firstword-{os.getpid()}-$host sh -c "$*"\n'
    )
    shell.chmod(0o755)
    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip("-n", name, "link", "set", device, "up")
        wait_until(lambda: all("state UP" in ip("-n", n, "link", "show", "eth0") for n in names))
        variables = {"HYDRA_LAUNCHER": "ssh", "HYDRA_LAUNCHER_EXEC": str(shell)}
        yield ["ip", "netns", "exec", names[0]], variables | {"UCX_TLS": "tcp,self"}
