"""Machines for cluster tests: each is an sshd in network, PID, mount and host-name namespaces of its own.

They share one bridge and have no route beyond it. Each has its own /tmp and home, so nothing passes between them but
through the network. With no package index in reach, each home starts with a virtual environment that links to the test
environment's third-party packages; the shipped install script then builds and installs Matinee into it.
"""

import json
import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
USER = "trainer"
HOME = "/tmp/home"

BOOT = r"""
set -e
disk=$1 name=$2
shift 2
hostname "$name"
ip link set lo up
mount --bind "$disk/passwd" /etc/passwd
mount --bind "$disk/hosts" /etc/hosts
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs /run
mkdir /run/sshd
for kept; do mkdir -p "$disk$kept"; mount --bind "$kept" "$disk$kept"; done
mount --rbind "$disk/tmp" /tmp
$(command -v sshd) -D -f /tmp/sshd_config -E /tmp/sshd.log &
echo booted
wait
"""

SSHD_CONFIG = """
HostKey /tmp/host_key
PermitRootLogin prohibit-password
PasswordAuthentication no
StrictModes no
UsePAM no
UseDNS no
PidFile none
"""


def _make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)


class Machine:
    def __init__(self, disk, address):
        self.address = address
        self.disk = disk
        self.home = disk / HOME.lstrip("/")
        (self.home / ".ssh").mkdir(parents=True)
        (disk / "passwd").write_text(f"{USER}:*:0:0::{HOME}:/bin/bash\n" + Path("/etc/passwd").read_text())
        (disk / "hosts").write_text(f"127.0.0.1 localhost\n{address} {disk.name}\n")
        (disk / "tmp/sshd_config").write_text(SSHD_CONFIG)
        _make_key(disk / "tmp/host_key")
        shared_paths = [path for path in (str(REPOSITORY), sys.prefix, sys.base_prefix) if path.startswith("/tmp/")]
        kill_on_parent_exit = ["setpriv", "--pdeathsig", "KILL"]
        namespaces = ["unshare", "--net", "--pid", "--uts", "--mount-proc", "--kill-child"]
        self._process = subprocess.Popen(
            [*kill_on_parent_exit, *namespaces, "bash", "-c", BOOT, "boot", disk, disk.name, *shared_paths],
            stdout=subprocess.PIPE,
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
        )
        assert self._process.stdout.readline() == b"booted\n"
        self.pid = self._process.pid

    def build_command(self, script, directory=HOME):
        """The argument list that runs a shell script on this machine."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts"]
        enter.append(f"--pid=/proc/{self.pid}/ns/pid_for_children")
        path = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
        environment = ["env", "-i", f"HOME={HOME}", f"PATH={path}", "TERM=xterm", "LANG=C.UTF-8"]
        return [*enter, *environment, "bash", "-c", f"cd {shlex.quote(str(directory))} && {script}"]

    def run(self, script, directory=HOME, check=True):
        """Returns what the script printed."""
        # A file, since an ssh master that lingers would hold a pipe open.
        with (self.disk / "output").open("w+", errors="replace") as output:
            result = subprocess.run(
                self.build_command(script, directory), stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
            output.seek(0)
            text = output.read()
        (self.disk / "output").unlink()
        assert not (check and result.returncode), f"{script}\n{text}"
        return text

    def run_ip(self, arguments):
        subprocess.run(["nsenter", f"--target={self.pid}", "--net", "ip", *arguments.split()], check=True)

    def list_processes(self):
        return self.run("ps -eo args=").splitlines()

    def is_running(self):
        return self._process.poll() is None

    def power_off(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()


class Network:
    """A client machine, which holds the bridge and the SSH key, and the nodes that are attached to that bridge."""

    def __init__(self, directory, prefix="10.77.0"):
        self._directory = directory
        self._prefix = prefix
        self.client = Machine(directory / "client", self.get_address(1))
        self._machines = [self.client]
        self.client.run_ip("link add name lan type bridge")
        self.client.run_ip(f"address add {self.client.address}/24 dev lan")
        self.client.run_ip("link set dev lan up")
        _make_key(self.client.home / ".ssh/matinee")

    def get_address(self, number):
        return f"{self._prefix}.{number}"

    def boot_node(self, number, resources):
        """Starts a node on which Ray will find the given resources."""
        node = Machine(self._directory / f"node{number}", self.get_address(number))
        self._machines.append(node)
        (node.home / ".ssh/authorized_keys").write_text((self.client.home / ".ssh/matinee.pub").read_text())
        (node.home / ".bashrc").write_text(
            # pip reads this variable backwards: 0 turns build isolation off.
            "export PIP_NO_INDEX=1 PIP_NO_BUILD_ISOLATION=0 PIP_DISABLE_PIP_VERSION_CHECK=1\n"
            f"export RAY_OVERRIDE_RESOURCES={shlex.quote(json.dumps(resources))}\n"
        )
        _link_packages(node.home)
        self.client.run_ip(f"link add name port{number} type veth peer name eth0 netns {node.pid}")
        self.client.run_ip(f"link set dev port{number} master lan up")
        node.run_ip(f"address add {node.address}/24 dev eth0")
        node.run_ip("link set dev eth0 up")
        return node

    def crash_node(self, node):
        """Takes the link down first, so that the node's peers receive no FIN or RST."""
        if node.is_running():
            node.run_ip("link set dev eth0 down")
        node.power_off()

    def close(self):
        for machine in self._machines:
            machine.power_off()


def _link_packages(home):
    directory = home / "matinee/venv"
    venv.create(directory, symlinks=True)
    next(directory.glob("lib/*/site-packages")).joinpath("linked.pth").write_text(sysconfig.get_path("purelib"))
    launcher = directory / "bin/ray"
    launcher.write_text(f"#!{HOME}/matinee/venv/bin/python\nfrom ray.scripts.scripts import main\nmain()\n")
    launcher.chmod(0o755)
