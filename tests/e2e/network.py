"""Ray nodes in network namespaces of their own, joined by veth, with no route to anywhere else."""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import yaml

from moeray.cluster.embedded.environment import private_environment
from moeray.cluster.settings import API_KEY_VARIABLE, NODE_LABEL
from tests.cluster.scripted import eventually

HEAD = "head"
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
SERVE = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]
# `ray start --address` refuses to run under the switch that keeps Ray from looking for a route.
JOIN = """
import sys, time
from ray._private.node import Node
from ray._private.parameter import RayParams
head, own, label, name = sys.argv[1:]
Node(RayParams(gcs_address=head, node_ip_address=own, labels={label: name}, num_cpus=0, num_gpus=0,
    resources={"TPU": 0}, object_store_memory=100 << 20, include_log_monitor=False), head=False)
print(name, "has joined", flush=True)
time.sleep(1e6)
"""


def ip(*args):
    subprocess.run(["ip", *args], check=True, capture_output=True)


class Network:
    """The head's namespace holds the bridge. `entered` moves the calling thread there."""

    def __init__(self, names, **variables):
        self.addresses = {name: f"10.77.0.{at}" for at, name in enumerate([HEAD, *names], 1)}
        self.home = Path(tempfile.mkdtemp(dir="/tmp"))  # short, for sockets' sake
        self._prefix = f"moeray-{secrets.token_hex(4)}-"
        self.environment = private_environment(self.home, os.environ) | variables
        self.environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        self.environment.pop(API_KEY_VARIABLE, None)

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.callback(self.__exit__)
            self._wire()
            self._start_ray()
            undo.pop_all()
        return self

    def __exit__(self, *_):
        for name in self.addresses:
            while processes := self.processes(name):
                for process in processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                psutil.wait_procs(processes, timeout=1)
            subprocess.run(["ip", "netns", "delete", self._prefix + name], capture_output=True)
        shutil.rmtree(self.home, ignore_errors=True)

    def processes(self, name):
        """All that were started in a node's namespace, but for this one."""
        listed = subprocess.run(["ip", "netns", "pids", self._prefix + name], capture_output=True)
        found = []
        for pid in set(map(int, listed.stdout.split())) - {os.getpid()}:
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(pid))
        return found

    @contextlib.contextmanager
    def entered(self):
        """Sockets, threads and processes that this thread makes meanwhile are on the head."""
        with (
            open("/proc/thread-self/ns/net") as own,
            open(f"/run/netns/{self._prefix}{HEAD}") as to,
        ):
            _set_namespace(to)
            try:
                yield self
            finally:
                _set_namespace(own)

    def connect(self, name, up):
        ip("-n", self._prefix + HEAD, "link", "set", f"to-{name}", "up" if up else "down")

    def deploy(self, config, **variables):
        (file := self.home / "serve.yaml").write_text(yaml.safe_dump(config))
        self.serve("deploy", file, **variables)

    def serve(self, *args, **variables):
        """What Serve's command prints, in a shell with these further variables."""
        before, shell = len(self.output), [f"{name}={value}" for name, value in variables.items()]
        assert self._run(HEAD, "env", *shell, *SERVE, *args).wait(120) == 0, self.output
        return self.output[before:]

    @property
    def output(self):
        return (self.home / "output").read_text()

    def _wire(self):
        head = self._prefix + HEAD
        for name, address in self.addresses.items():
            ip("netns", "add", own := self._prefix + name)
            if name == HEAD:
                ip("-n", head, "link", "add", "eth0", "type", "bridge")
            else:
                ip(
                    "-n",
                    head,
                    "link",
                    "add",
                    f"to-{name}",
                    "type",
                    "veth",
                    "peer",
                    "eth0",
                    "netns",
                    own,
                )
                ip("-n", head, "link", "set", f"to-{name}", "master", "eth0", "up")
            ip("-n", own, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip("-n", own, "link", "set", device, "up")

    def _start_ray(self):
        address = self.addresses[HEAD]
        flags = f"--head --node-ip-address {address} --labels {NODE_LABEL}={HEAD} --num-gpus 0"
        flags += f" --num-cpus 1 --object-store-memory {200 << 20} --disable-usage-stats"
        flags += ' --resources {"TPU":0} --include-log-monitor false'
        assert self._run(HEAD, *RAY, "start", *flags.split()).wait(300) == 0, self.output
        for name in list(self.addresses)[1:]:  # at once, they would choose the same sockets
            self._join(name)

    def _join(self, name):
        args = f"{self.addresses[HEAD]}:6379", self.addresses[name], NODE_LABEL, name
        node = self._run(name, sys.executable, "-c", JOIN, *args)
        eventually(lambda: f"{name} has joined" in self.output or node.poll(), 300)
        assert node.poll() is None, self.output

    def _run(self, name, *command):
        with (self.home / "output").open("a") as log:
            return subprocess.Popen(
                ["ip", "netns", "exec", self._prefix + name, *command],
                env=self.environment,
                cwd=self.home,
                stdout=log,
                stderr=log,
            )


def _set_namespace(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns")
