"""The real sshd and adbd, and the private network that adbd and Ray must stay in."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

HERE = Path(__file__).parent
DAEMONS = Path(sys.prefix) / "daemons"


def lacking(reason):
    """Skip, except where every component must be there."""
    if os.environ.get("HOTLAP_TEST_REQUIRE"):
        pytest.fail(f"{reason}; .ci/install-remote installs it")
    pytest.skip(f"{reason}; .ci/install-remote installs it")


def wait_for(condition, what, seconds=60):
    # Counted, not read from a clock, so that a suspended test does not time out.
    for _ in range(int(seconds / 0.05)):
        if result := condition():
            return result
        time.sleep(0.05)
    raise AssertionError(f"Timed out waiting for {what}")


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def kill_tree(process):
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    process.kill()
    process.wait()


def processes_in(folder):
    """The live processes that work in or below a folder, even one that has been removed."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.cwd().startswith(str(folder)):
                found.append(process.cmdline())
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Sshd:
    """On loopback only, for one fresh key."""

    def __init__(self, folder):
        program = next((path for path in (DAEMONS / "usr/sbin/sshd", Path("/usr/sbin/sshd")) if path.exists()), None)
        if not program or not shutil.which("ssh"):
            lacking("There is no OpenSSH server and client")
        if os.geteuid() == 0 and not Path("/run/sshd").is_dir():
            lacking("sshd needs /run/sshd when root starts it")
        self.folder, self.port, self.log, self.home = folder, free_port(), folder / "log", folder / "home"
        self.home.mkdir()
        for key in ("host", "id", "stranger"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        (folder / "known").write_text(f"[127.0.0.1]:{self.port} {(folder / 'host.pub').read_text()}")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/id.pub\n"
            "PidFile none\nUsePAM no\nStrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            f"DisableForwarding yes\nSetEnv HOME={self.home}\n"
        )
        # A login that talks must not disturb anything.
        (self.home / ".bashrc").write_text("echo Welcome to the board\n")
        with self.log.open("w") as log:
            self.process = subprocess.Popen([program, "-D", "-e", "-f", folder / "sshd_config"], stderr=log)
        wait_for(lambda: "listening" in self.log.read_text() or self.process.poll() is not None, "sshd")
        assert self.process.poll() is None, self.log.read_text()

    def client(self, key="id", known="known"):
        """A value for HOTLAP_SSH, under which the host `board` is this server."""
        config = self.folder / f"config-{key}-{known}"
        config.write_text(
            f"Host *\n HostName 127.0.0.1\n Port {self.port}\n IdentityFile {self.folder / key}\n IdentitiesOnly yes\n"
            f" IdentityAgent none\n UserKnownHostsFile {self.folder / known}\n GlobalKnownHostsFile /dev/null\n"
        )
        return shlex.join(["ssh", "-F", str(config)])

    @property
    def logins(self):
        return self.log.read_text().count("Accepted publickey")

    def drop(self):
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.name().startswith("sshd"):
                    child.kill()

    def stop(self):
        kill_tree(self.process)


class PrivateNetwork:
    """Only loopback, and its own processes and mounts. All of them end with it, or with the tests' process."""

    def __init__(self):
        if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
            lacking("There is no unshare, nsenter and ip")
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        flags = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._holder = subprocess.Popen(
            ["unshare", *as_root, *flags, "sh", "-c", "ip link set lo up && echo ready && cat; exit"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if self._holder.stdout.readline() != b"ready\n":
            self.stop()
            lacking("This machine allows no private network namespace")
        (first,) = psutil.Process(self._holder.pid).children()
        assert os.readlink(f"/proc/{first.pid}/ns/net") != os.readlink("/proc/self/ns/net")  # noqa: PTH115
        user = ["--user", "--preserve-credentials"] if as_root else []
        self.prefix = ["nsenter", f"--target={first.pid}", *user, "--net", "--pid", "--mount"]

    def start(self, *command, **options):
        return subprocess.Popen([*self.prefix, *map(str, command)], stdin=subprocess.DEVNULL, **options)

    def run(self, *command, **options):
        return subprocess.run([*self.prefix, *map(str, command)], capture_output=True, text=True, **options)

    def listens(self, port):
        return f":{port:04X} " in "".join(
            line for line in self.run("cat", "/proc/net/tcp", "/proc/net/tcp6").stdout.splitlines() if " 0A " in line
        )

    def stop(self):
        self._holder.stdin.close()
        self._holder.wait()
        self._holder.stdout.close()


class Android:
    """The real adb client, server and daemon, all in a private network: adbd gives a shell to anyone."""

    def __init__(self, folder):
        self._daemon = DAEMONS / "usr/lib/android-sdk/platform-tools/adbd"
        if not self._daemon.exists() or not (adb := shutil.which("adb")):
            lacking("There is no adb and adbd")
        self.network, self.bin, self._daemons = PrivateNetwork(), folder / "bin", {}
        self._settings = ["env", "-i", f"HOME={folder}", f"TMPDIR={folder}", "PATH=/usr/bin:/bin"]
        client = [*self._settings, "ADB_MDNS=0", "ADB_USB=0", "ADB_EMU=0", adb]
        self._adb = write_script(self.bin / "adb", f'#!/bin/sh\nexec {shlex.join(self.network.prefix + client)} "$@"\n')
        self._server = self.network.start(*client, "nodaemon", "server", stderr=subprocess.DEVNULL)
        wait_for(lambda: self.network.listens(5037), "the adb server")

    def adb(self, *arguments):
        return subprocess.run([self._adb, *arguments], capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout

    def boot(self, port=5555):
        if port not in self._daemons:
            libraries = [str(path) for arch in DAEMONS.glob("usr/lib/*-linux-gnu") for path in (arch / "android", arch)]
            settings = [*self._settings, f"LD_LIBRARY_PATH={':'.join(libraries)}", f"ADBD_PORT={port}"]
            self._daemons[port] = self.network.start(
                *settings, sys.executable, HERE / "without_vsock.py", self._daemon, stderr=subprocess.DEVNULL
            )
            wait_for(lambda: self.network.listens(port), "adbd")
        return f"127.0.0.1:{port}"

    def connect(self, port=5555):
        serial = self.boot(port)
        if f"{serial}\tdevice" not in self.adb("devices"):
            self.adb("disconnect", serial)
            self.adb("connect", serial)
            wait_for(lambda: f"{serial}\tdevice" in self.adb("devices"), "the device")
        return serial

    def drop(self, port=5555):
        """Kill the daemon, and nothing that it started."""
        entry = self._daemons.pop(port)
        psutil.Process(entry.pid).children()[0].kill()
        entry.wait()

    def stop(self):
        self.network.stop()
        for process in (self._server, *self._daemons.values()):
            process.wait()
