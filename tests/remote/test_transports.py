"""What every transport must do, against sshd, adbd and a stand-in for the farm's tool."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from remote import servers
from remote.conftest import AWKWARD

from hotlap.errors import DeviceError, InputError
from hotlap.remote import devicefarm as farm
from hotlap.remote.target import PROGRESS_LOG, Remote
from hotlap.remote.workspace import LARGE_BYTES, STORE, open_workspace

ENDLESS = "sleep 600 & echo started; sleep 600"


def opened(target):
    return open_workspace(Remote.of(**target.keywords))


def test_status_output_and_files_arrive_whatever_their_names(target, tmp_path):
    contents = {AWKWARD: os.urandom(LARGE_BYTES), f"-rf/{AWKWARD}": b"\r\n\x06\0", "--help": b""}
    files = {f"files/{name}": tmp_path / f"-{number} {AWKWARD}" for number, name in enumerate(contents)}
    for file, content in zip(files.values(), contents.values(), strict=True):
        file.write_bytes(content)
    with opened(target) as workspace:
        reply = workspace.run("echo out; echo err >&2; printf 'no newline'; exit 7", doing="echo")
        assert (reply.status, reply.lines) == (7, ["out", "err", "no newline"])
        assert workspace.run("kill -9 $$", doing="kill").status == 137
        workspace.put(files, keep=files)
        for copy in (workspace.get("files"), workspace.get("files")):
            assert {name: (copy / name).read_bytes() for name in contents} == contents
        with pytest.raises(DeviceError, match="Downloading from"):
            workspace.get("absent")
    target.assert_clean()


@pytest.mark.parametrize("target", ["ssh", "adb"], indirect=True)
def test_a_large_model_is_uploaded_once_kept_private_and_reused_only_by_content(target, tmp_path, caplog):
    caplog.set_level("INFO", PROGRESS_LOG)
    file = tmp_path / "weights"
    file.write_bytes(os.urandom(LARGE_BYTES))

    def upload():
        with opened(target) as workspace:
            workspace.put({"a": file, "b": file}, keep=["a", "b"])
            assert (target.folder / workspace.folder / "b").read_bytes() == file.read_bytes()
        return len(caplog.messages)

    assert (upload(), upload()) == (1, 1)
    assert caplog.messages[0].startswith("Uploading weights (1.0 MB)")
    (stored,) = (target.folder / STORE).iterdir()
    assert [path.stat().st_mode & 0o777 for path in (stored.parent, stored)] == [0o700, 0o600]
    for count, damaged in enumerate([b"cut off", bytes(LARGE_BYTES)], 2):
        stored.write_bytes(damaged)
        assert upload() == count
    file.write_bytes(os.urandom(LARGE_BYTES))
    assert upload() == 4


def test_nothing_stays_on_the_farms_shared_device(devicefarm, tmp_path):
    (devicefarm.folder / STORE).mkdir(parents=True)
    (file := tmp_path / "weights").write_bytes(os.urandom(LARGE_BYTES))
    with opened(devicefarm) as workspace:
        workspace.put({"model": file}, keep=["model"])
    assert not list(devicefarm.folder.iterdir())


def test_what_earlier_runs_left_is_removed_and_a_store_that_was_open_is_not_trusted(target):
    store, abandoned, live = (target.folder / name for name in (STORE, "hotlap-run-old", "hotlap-run-live"))
    for folder in (store / "cache", store / "code-1", abandoned, live):
        folder.mkdir(parents=True)
    (store / ("0" * 64)).write_text("samples")
    store.chmod(0o777)
    os.utime(abandoned, (time.time() - 3600,) * 2)
    with opened(target):
        assert not list(store.glob("*")) and not abandoned.exists() and live.exists()
        assert not store.exists() or store.stat().st_mode & 0o777 == 0o700


def test_a_command_past_its_limit_is_stopped_with_its_children(target):
    with opened(target) as workspace:
        with pytest.raises(DeviceError, match=r"The nap on .* did not finish in 1 s.*--remote-timeout"):
            workspace.run(ENDLESS, doing="The nap", timeout=1)
        assert not servers.processes_in(target.folder)
    target.assert_clean()


def test_a_dropped_connection_is_an_error_and_the_target_clears_up(target):
    with pytest.raises(DeviceError, match=r"connection to .* dropped"), opened(target) as workspace:
        workspace.run(ENDLESS, doing="The nap", on_line=lambda line: line == "started" and target.drop())
    target.assert_clean(seconds=10)


@pytest.mark.parametrize("target", ["ssh", "adb"], indirect=True)
def test_the_target_clears_up_after_a_connection_that_drops_between_commands(target, tmp_path):
    (tmp_path / "samples").write_text("private")
    with opened(target) as workspace:
        workspace.put({"samples": tmp_path / "samples"})
        target.drop()
        target.assert_clean(seconds=10)


def test_the_farms_device_clears_up_when_it_hears_nothing_more(devicefarm, tmp_path, monkeypatch):
    monkeypatch.setattr(farm, "LEASE_SECONDS", 2)
    with opened(devicefarm) as workspace:
        lease, renewals = Path(workspace.folder, ".lease"), set()
        servers.wait_for(lambda: renewals.add(lease.read_text()) or len(renewals) > 16, "twice its term in renewals")
        (tmp_path / "bin" / "devicefarm-cli.unreserved").touch()
        devicefarm.assert_clean(seconds=15)


def test_an_interrupt_ends_the_remote_command(target):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), opened(target) as workspace:
        workspace.run(ENDLESS, doing="The nap", on_line=interrupt)
    target.assert_clean()


def test_the_target_clears_up_after_a_host_that_was_killed(ssh):
    program = (
        "import sys; from hotlap.remote import target, workspace\n"
        "with workspace.open_workspace(target.Remote.of(sys.argv[1], remote_dir=sys.argv[2])) as there:\n"
        f"    there.run({ENDLESS!r}, doing='', on_line=lambda line: print(line, flush=True))"
    )
    command = [sys.executable, "-c", program, ssh.address, ssh.folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL) as host:
        assert host.stdout.readline() == b"started\n"
        assert servers.processes_in(ssh.folder)
        host.send_signal(signal.SIGKILL)
    ssh.assert_clean(seconds=10)
    ssh.drop()


def test_runs_at_the_same_time_do_not_meet(ssh, tmp_path):
    file, folders = tmp_path / "weights", []
    file.write_bytes(os.urandom(LARGE_BYTES))

    def use():
        with opened(ssh) as workspace:
            workspace.put({"model": file}, keep=["model"])
            if Path(workspace.folder, "model").read_bytes() == file.read_bytes():
                folders.append(workspace.folder)

    threads = [threading.Thread(target=use) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(folders)) == 3


def test_a_folder_that_cannot_be_made_names_the_flag(target):
    target.folder.write_text("a file")
    with pytest.raises(DeviceError, match=r"Could not work in .*--remote-dir"), opened(target):
        pass


@pytest.mark.parametrize("size", [LARGE_BYTES // 2, 2 * LARGE_BYTES])
def test_a_full_disk_is_named_and_keeps_nothing(adb, android, tmp_path, size):
    adb.folder.mkdir()
    android.network.run("mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", adb.folder, check=True)
    (tmp_path / "weights").write_bytes(os.urandom(size))
    with pytest.raises(DeviceError, match=r"disk of adb://.* is full"), opened(adb) as workspace:
        workspace.put({"model": tmp_path / "weights"}, keep=["model"])
    assert android.network.run("find", adb.folder, "-type", "f").stdout == ""


def test_ssh_uses_one_connection_and_closes_it(ssh, sshd):
    before = sshd.logins
    with open_workspace(Remote.of(ssh.address)) as workspace:
        assert workspace.folder.startswith(f"{sshd.home}/.cache/hotlap/")
        for _ in range(3):
            workspace.run("true", doing="true")
    assert sshd.logins == before + 1
    servers.wait_for(lambda: not servers.psutil.Process(sshd.process.pid).children(), "the connection to close", 5)


@pytest.mark.parametrize(
    ("client", "address", "message"),
    [
        ({"key": "stranger"}, "ssh://board", "Permission denied.*ssh-copy-id"),
        ({"known": "nobody"}, "ssh://board", "Host key verification failed.*check the host's key"),
        ({}, "ssh://board:{closed}", "Could not reach.*Connection refused"),
    ],
)
def test_ssh_that_cannot_log_in_says_why(sshd, monkeypatch, client, address, message):
    monkeypatch.setenv("HOTLAP_SSH", sshd.client(**client))
    with (
        pytest.raises(DeviceError, match=message),
        open_workspace(Remote.of(address.format(closed=servers.free_port()))),
    ):
        pass


@pytest.mark.parametrize(
    "place",
    ["", "-oProxyCommand=x", "-l@board", "a b", "$(x)", "board:0", "board:99999", "me:secret@board", "board/path"],
)
def test_a_name_never_becomes_an_ssh_option(ssh, place):
    with pytest.raises(InputError, match="An ssh target is") as refusal:
        Remote.of(f"ssh://{place}").connect()
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("scheme", "message"), [("ssh://board", "OpenSSH"), ("adb://", "platform tools"), ("devicefarm://", "Samsung")]
)
def test_a_missing_client_is_named(monkeypatch, tmp_path, scheme, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DeviceError, match=f"was not found.*{message}"):
        Remote.of(scheme).connect()


def test_adb_takes_the_only_device_and_asks_among_several(adb, android, monkeypatch):
    assert Remote.of("adb://").connect().address == adb.address
    second = android.boot(5557)
    try:
        assert Remote.of(f"adb://{second}").connect().address == f"adb://{second}"  # it connects by itself
        with pytest.raises(InputError, match=f"several devices.*{adb.address}.*{second}"):
            Remote.of("adb://").connect()
        monkeypatch.setenv("ANDROID_SERIAL", second)
        assert Remote.of("adb://").connect().address == f"adb://{second}"
        android.drop(5557)
        servers.wait_for(lambda: f"{second}\toffline" in android.adb("devices"), "adb to notice")
        with pytest.raises(DeviceError, match=r"'offline'.*reconnect"):
            Remote.of("adb://").connect()
    finally:
        android.adb("disconnect", second)


def test_adb_without_the_device_says_so(adb, android):
    with pytest.raises(DeviceError, match=f"no device 'R5CT1'.*{adb.address}"):
        Remote.of("adb://R5CT1").connect()
    with pytest.raises(DeviceError, match=r"Could not reach adb://127.0.0.1:5599"):
        Remote.of("adb://127.0.0.1:5599").connect()
    with pytest.raises(InputError):
        Remote.of("adb://-d").connect()
    android.adb("disconnect")
    with pytest.raises(DeviceError, match="sees no device"):
        Remote.of("adb://").connect()


def test_an_unauthorised_phone_gets_advice(tmp_path, monkeypatch):
    # Debian's adbd never asks for a key, so this one listing is a stand-in.
    servers.write_script(
        tmp_path / "adb", "#!/bin/sh\nprintf 'List of devices attached\\nR5CT1\\tunauthorized\\n\\n'\n"
    )
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DeviceError, match=r"adb://R5CT1 .*allow USB debugging"):
        Remote.of("adb://").connect()


def test_the_farm_without_a_reservation_says_how_to_get_one(devicefarm, tmp_path):
    (tmp_path / "bin" / "devicefarm-cli.unreserved").touch()
    with pytest.raises(DeviceError, match=r"No device is assigned.*devicefarm-cli -Q"), opened(devicefarm):
        pass


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"on": "board"}, "A target is"),
        ({"on": "ftp://board"}, "A target is"),
        ({"on": None, "remote_dir": "/x"}, "Name one with --on"),
        ({"on": "adb://", "runner": "absent"}, "is not a file"),
        ({"on": "adb://", "runner_kind": "enn"}, "goes with --runner"),
        ({"on": "adb://", "remote_timeout": 0}, "above 0"),
        ({"on": "adb://", "remote_dir": "a\nb"}, "line break"),
        ({"on": "adb://", "chipset": "E9955"}, "with a runner"),
    ],
)
def test_bad_settings_are_refused(keywords, message):
    with pytest.raises(InputError, match=message):
        Remote.of(**keywords)
