"""The mpiexec command for a layout."""

import importlib.util
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig

from firstword.errors import OptionError
from firstword.graph.rewrites.sharding import evenly

_RANK_MODULE = "firstword.parallel.rank"


def find_mpiexec() -> str:
    """Finds mpiexec, preferably beside this Python, where it matches the ranks' MPI library."""
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
    program = shutil.which("mpiexec", path=os.pathsep.join(folders))
    if program is None or importlib.util.find_spec("mpi4py") is None:
        raise OptionError(
            "Running in several processes needs MPI. In firstword's folder, run "
            "`pip install '.[cluster]'`."
        )
    return program


def check_mpiexec() -> None:
    """Refuses Open MPI's mpiexec, which takes other options than MPICH's and its relatives'."""
    version = subprocess.run([program := find_mpiexec(), "--version"], capture_output=True).stdout
    if re.search(rb"Open ?(MPI|RTE)", version):
        raise OptionError(
            f"{program} is Open MPI's, but firstword needs MPICH's. Run `pip install mpich` in "
            "this Python's environment, which puts one where it is found first."
        )


def own_address(hosts: tuple[str, ...]) -> str:
    """The address at which ranks can reach this process. It is loopback if all hosts are local."""
    for host in hosts:
        try:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
                probe.connect((host, 9))  # sends nothing, but chooses the route
                address: str = probe.getsockname()[0]
        except OSError as cause:
            raise OptionError(f"Cannot reach {host}: {cause.strerror}. Check --hosts.") from None
        if not address.startswith("127."):
            return address
    return "127.0.0.1"


def command(ranks: int, hosts: tuple[str, ...], address: str, port: int) -> list[str]:
    placement = ["-launcher", "fork", "-hosts", "localhost"]  # also inside a Slurm allocation
    if hosts:
        shares = zip(hosts, evenly(ranks, len(hosts)), strict=True)
        placement = ["-hosts", ",".join(f"{host}:{len(share)}" for host, share in shares)]
    # Ranks divide the inherited affinity mask themselves, which mpiexec's binding would escape.
    flags = ["-localhost", address, "-bind-to", "none", "-n", str(ranks)]
    rank = [sys.executable, "-P", "-m", _RANK_MODULE, address, str(port)]
    return [find_mpiexec(), *placement, *flags, *rank]
