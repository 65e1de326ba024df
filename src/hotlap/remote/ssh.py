"""ssh://, through the system's OpenSSH client, so that the user's config, agent and host-key checks apply."""

import os
import re
import shlex
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hotlap.errors import DeviceError, InputError, brief
from hotlap.remote.client import Finished, call
from hotlap.remote.transport import PULL_SECONDS, Transport, transfer_seconds
from hotlap.system.settings import setting

# Narrow on purpose: ssh puts both names into the shell commands of a user's config.
_PLACE = re.compile(
    r"(?:(?P<user>\w[\w.@+-]*)@)?(?:(?P<host>\w[\w.+-]*)|\[(?P<ipv6>[0-9a-fA-F:.]+(?:%\w+)?)\])(?::(?P<port>\d{1,5}))?"
)
_OPTIONS = ("RemoteCommand=none", "ClearAllForwardings=yes", "ServerAliveInterval=10")
_ARCHIVE_FOLLOWS = "hotlap-archive"
# Scripts and paths go through stdin, so the login shell, which may be fish or csh, parses only these fixed words.
_RECEIVE = """sh -c 'IFS= read -r file && umask 077 && cat >"$file"'"""
_SEND = f"""sh -c 'IFS= read -r folder && cd "$folder" && echo {_ARCHIVE_FOLLOWS} && COPYFILE_DISABLE=1 tar -cf - .'"""
_ADVICE = {
    "Host key verification failed": "Connect once with plain ssh, and check the host's key",
    "Permission denied": "Check the user's name, and that the target has your key (ssh-copy-id)",
}


class Ssh(Transport):
    default_folder = "~/.cache/hotlap"

    def __init__(self, place: str) -> None:
        parts = _PLACE.fullmatch(place)
        if not parts or not 0 < int(parts["port"] or 22) < 65536:
            raise InputError(
                "An ssh target is ssh://[user@]host[:port], with no password or path. Put other settings in your "
                "ssh config or in HOTLAP_SSH."
            )
        self.address, self._host = f"ssh://{place}", parts["host"] or parts["ipv6"]
        can_ask = sys.stdin is not None and sys.stdin.isatty()
        self.patience = 120.0 if can_ask else 20.0  # a person may be typing a password
        self._command = [*_program(), "-T", "-x"]
        for flag, value in (("-l", parts["user"]), ("-p", parts["port"])):
            self._command += [flag, value] if value else []
        self._add_options(*_OPTIONS, *([] if can_ask else ["BatchMode=yes"]))
        self._sockets: str | None = None
        # A connection that the user already shares may have cost a second factor. Windows' client shares none.
        if sys.platform != "win32" and self._control("check").status != 0:
            # A socket's path must be short, and TMPDIR may not be.
            self._sockets = tempfile.mkdtemp(prefix="hotlap-", dir="/tmp" if os.access("/tmp", os.W_OK) else None)
            self._add_options("ControlMaster=auto", f"ControlPath={self._sockets}/ssh", "ControlPersist=120")

    def _add_options(self, *options: str) -> None:
        self._command += [word for option in options for word in ("-o", option)]

    def _control(self, request: str) -> Finished:
        return call([*self._command, "-O", request, "--", self._host], 5)

    def _call(self, remote_command: str, timeout: float, **streams: Any) -> Finished:
        return call([*self._command, "--", self._host, remote_command], timeout, **streams)

    def shell(self, script: str, timeout: float, on_line: Callable[[str], None]) -> Finished:
        # In braces, so that a script that is cut off does not run at all.
        return self._call("sh", timeout, feed=[os.fsencode(f"{{\n{script}\n}}\n")], on_line=on_line)

    def no_answer(self, finished: Finished) -> str:
        advice = next((advice for sign, advice in _ADVICE.items() if sign in finished.errors), None)
        return f"{super().no_answer(finished)} {advice or 'Check that plain ssh reaches it, and that it has sh'}."

    def push(self, file: Path, destination: str, on_bytes: Callable[[int], None]) -> None:
        def chunks() -> Iterator[bytes]:
            yield os.fsencode(destination) + b"\n"
            with file.open("rb") as content:
                while chunk := content.read(1 << 20):
                    yield chunk
                    on_bytes(content.tell())

        finished = self._call(_RECEIVE, transfer_seconds(file.stat().st_size), feed=chunks())
        if finished.status != 0:
            raise self.transfer_failed("Uploading to", finished)

    def pull(self, folder: str, destination: Path) -> None:
        with tempfile.TemporaryFile(dir=destination.parent) as received:
            finished = self._call(_SEND, PULL_SECONDS, feed=[os.fsencode(folder) + b"\n"], into=received)
            received.seek(0)
            # Whatever the login's start-up files print comes first.
            if finished.status != 0 or not any(line.endswith(f"{_ARCHIVE_FOLLOWS}\n".encode()) for line in received):
                raise self.transfer_failed("Downloading from", finished)
            try:
                with tarfile.open(fileobj=received, mode="r|") as archive:
                    _extract_files(archive, destination)
            except tarfile.TarError as error:
                raise DeviceError(f"What {self.address} sent is damaged ({brief(error)}).") from error

    def close(self) -> None:
        if self._sockets:
            if any(Path(self._sockets).iterdir()):
                self._control("exit")
            shutil.rmtree(self._sockets, ignore_errors=True)
            self._sockets = None


def _extract_files(archive: tarfile.TarFile, destination: Path) -> None:
    """Plain files only, and only below `destination`. tarfile's own filter is missing from Debian 12's Python."""
    destination.mkdir()
    for member in archive:
        path = (destination / member.name).resolve()
        if member.isfile() and path.is_relative_to(destination.resolve()) and (content := archive.extractfile(member)):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)


def _program() -> list[str]:
    try:
        words = shlex.split(setting("ssh") or "ssh", posix=sys.platform != "win32")
    except ValueError as error:
        raise InputError(f"HOTLAP_SSH is not a command line ({error}).") from error
    words = [os.path.expanduser(word.strip('"')) for word in words]  # noqa: PTH111 - most words are no paths
    if not shutil.which(words[0]):
        raise DeviceError(f"'{words[0]}' was not found. Install the OpenSSH client, or name one in HOTLAP_SSH.")
    return words


connect = Ssh
