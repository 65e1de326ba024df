"""One run's folder on a target, and the store beside it that keeps models and code, and never samples."""

import contextlib
import logging
import posixpath
import re
import tarfile
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from shlex import quote

from hotlap.errors import DeviceError
from hotlap.remote.target import Remote, tell
from hotlap.remote.transport import CLEAR, Disconnected, Reply, Transport
from hotlap.system.files import file_digest

log = logging.getLogger("hotlap")

STORE = "hotlap-store"
LARGE_BYTES = 1 << 20
KEPT_DAYS = 30
_ABANDONED_MINUTES = 10  # the folder of a live run is touched each second
_FILES_PER_COMMAND = 40  # adb limits a command's length
_NEARLY_FULL_KB = 1024
_PROGRESS_SECONDS = 2.0
_FILE_WORK_SECONDS = 900
# Code is run from the store, so it must be this user's, and always have been closed to other writers.
# Entries named by a bare digest, and `cache`, are an earlier release's and hold samples.
_OPEN_STORE = f"""\
[ ! -e {STORE} ] || [ -O {STORE} ] || {{ echo '{STORE} is not yours'; exit 1; }}
[ -z "$(find {STORE}/ -prune '(' -perm -020 -o -perm -002 ')' 2>/dev/null)" ] || rm -rf {STORE}/code-* {STORE}/searches
mkdir -p {STORE} && chmod 700 {STORE} || exit
rm -rf {STORE}/{"[0-9a-f]" * 16}* {STORE}/cache
find {STORE}/* -prune -mtime +{KEPT_DAYS} -exec rm -rf {{}} ';' 2>/dev/null
"""


class TargetDiskFull(DeviceError):
    pass


class Workspace:
    def __init__(self, transport: Transport, parent: str | None, scratch: Path) -> None:
        self.address, self.scratch = transport.address, scratch
        self._transport = transport
        parent, name = parent or transport.default_folder, f"hotlap-run-{uuid.uuid4().hex[:12]}"
        reply = transport.run(
            f"mkdir -p {shell_path(parent)} && cd {shell_path(parent)} || exit\n"
            + (f"rm -rf {STORE} 2>/dev/null\n" if transport.is_shared else _OPEN_STORE)
            + f"find hotlap-run-* -prune -mmin +{_ABANDONED_MINUTES} -exec rm -rf {{}} ';' 2>/dev/null\n"
            f"mkdir {name} && printf 'in:%s\\n' \"$PWD\"",
            doing="Making a folder",
        )
        found = [line.partition("in:")[2] for line in reply.lines if "in:/" in line]
        if reply.status or not found:
            raise DeviceError(
                f"Could not work in {parent} on {self.address} ({reply.said}). Choose one with --remote-dir."
            )
        self.folder = posixpath.join(found[0], name)
        self.store = "." if transport.is_shared else f"../{STORE}"
        """Where to put what later runs can use, from the run's folder."""

    def run(
        self, script: str, *, doing: str, timeout: float | None = None, on_line: Callable[[str], None] | None = None
    ) -> Reply:
        return self._transport.run(script, folder=self.folder, timeout=timeout, on_line=on_line, doing=doing)

    def put(self, files: Mapping[str, Path], keep: Collection[str] = ()) -> None:
        """Upload files under these relative names. The large ones among `keep` go through the store."""
        stored = [name for name in keep if files[name].stat().st_size >= LARGE_BYTES and not self._transport.is_shared]
        try:
            for start in range(0, len(stored), _FILES_PER_COMMAND):
                self._put_stored({name: files[name] for name in stored[start : start + _FILES_PER_COMMAND]})
            if rest := {name: files[name] for name in files.keys() - stored}:
                self._put_archive(rest)
        except DeviceError as error:
            raise self.blaming_the_disk(error) from error.__cause__

    def _put_stored(self, files: Mapping[str, Path]) -> None:
        digests = {name: file_digest(file) for name, file in files.items()}
        entries = {name: f"{self.store}/file-{digest}" for name, digest in digests.items()}
        steps = []
        for name, digest in digests.items():
            # The run's own copy is checked, so that nothing can change between the check and the use.
            path = quote(f"./{name}")
            steps.append(
                f'[ -f {entries[name]} ] && {_link(entries[name], name)} && case "$(sha256sum <{path})" in {digest}*) '
                f"touch {entries[name]};; *) false;; esac || {{ rm -f {path}; echo missing:{digest}; }}"
            )
        missing = "\n".join(self._must("\n".join(steps)).lines)
        uploaded = set()
        for name, digest in digests.items():
            if f"missing:{digest}" in missing:
                steps = []
                if digest not in uploaded:
                    steps = [self._upload(files[name], files[name].name, digest), f"chmod 600 {digest}"]
                    steps.append(f"mv -f {digest} {entries[name]}")
                    uploaded.add(digest)
                self._must(" && ".join([*steps, _link(entries[name], name)]))

    def _put_archive(self, files: Mapping[str, Path]) -> None:
        path = self.scratch / "files.tar"
        with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as archive:
            for name, file in files.items():
                member = tarfile.TarInfo(name)
                member.size, member.mode, member.mtime = file.stat().st_size, 0o644, 1
                with file.open("rb") as content:
                    archive.addfile(member, content)
        digest = file_digest(path)
        self._must(f"{self._upload(path, f'{len(files):,} file(s)', digest)} && tar -xof {digest} && rm {digest}")
        path.unlink()

    def _upload(self, file: Path, label: str, digest: str) -> str:
        """Upload a file under the name of its digest. Returns the command that checks it."""
        size, told = file.stat().st_size, time.monotonic()
        heading = f"Uploading {label} ({size / 1e6:,.1f} MB) to {self.address}"

        def on_bytes(sent: int) -> None:
            nonlocal told
            if time.monotonic() - told >= _PROGRESS_SECONDS:
                told = time.monotonic()
                tell(f"{heading}: {sent / size:.0%}")

        if size >= LARGE_BYTES:
            tell(heading)
        self._transport.push(file, f"{self.folder}/{digest}", on_bytes)
        return (
            f'{{ [ "$(wc -c <{digest})" -eq {size} ] && case "$(sha256sum {digest} 2>/dev/null)" in {digest}*|"") ;; '
            f"*) false;; esac || {{ echo {quote(f'{label} arrived cut off or damaged')}; false; }}; }}"
        )

    def _must(self, script: str) -> Reply:
        reply = self.run(script, doing="Storing files", timeout=_FILE_WORK_SECONDS)
        if reply.status:
            raise DeviceError(f"Storing files on {self.address} failed: {reply.said}.")
        return reply

    def get(self, folder: str) -> Path:
        """Download a folder. The copy lasts as long as the workspace."""
        destination = self.scratch / uuid.uuid4().hex[:12]
        self._transport.pull(f"{self.folder}/{folder}", destination)
        return destination

    def blaming_the_disk(self, error: DeviceError) -> DeviceError:
        """The error, or a plainer one if the target's disk is full. Few programs say so when it is."""
        if isinstance(error, Disconnected | TargetDiskFull):
            return error
        full = bool(re.search("No space left|quota exceeded", str(error), re.IGNORECASE))
        if not full:
            with contextlib.suppress(DeviceError):
                usage = re.search(r"(\d+) +\d+%", "\n".join(self.run("df -k .", doing="df").lines))
                full = bool(usage and int(usage[1]) < _NEARLY_FULL_KB)
        if not full:
            return error
        return TargetDiskFull(
            f"The disk of {self.address} is full: no space is left in {posixpath.dirname(self.folder)}. Free some "
            f"({STORE} there can go), or choose another folder with --remote-dir. ({str(error).rstrip('.')})"
        )

    def remove(self, patience: float) -> None:
        """End whatever still runs, and remove the run's folder."""
        try:
            failed = bool(self._transport.run(f"folder={quote(self.folder)}; {CLEAR}", timeout=patience).status)
        except DeviceError:
            failed = True
        if failed:
            log.debug("Could not remove %s from %s.", self.folder, self.address)


@contextlib.contextmanager
def open_workspace(remote: Remote) -> Iterator[Workspace]:
    with contextlib.closing(remote.connect()) as transport, tempfile.TemporaryDirectory(prefix="hotlap-") as scratch:
        workspace, patience = Workspace(transport, remote.folder, Path(scratch)), transport.patience
        with transport.watching(workspace.folder):
            try:
                yield workspace
            except Disconnected:
                patience = 3  # the target clears up by itself when it loses the connection
                raise
            finally:
                workspace.remove(patience)


def shell_path(path: str) -> str:
    """A path as one word for the target's shell. Only a leading ~ keeps its meaning, and it is never an option."""
    if path == "~" or path.startswith("~/"):
        return '"$HOME"/' + quote(path[2:])
    return quote(path) if path.startswith("/") else '"$PWD"/' + quote(path)


def _link(entry: str, name: str) -> str:
    # No symbolic link, through which runtimes refuse to read weights. Android forbids hard ones, hence the copy.
    path, parent = quote(f"./{name}"), quote(posixpath.dirname(f"./{name}"))
    return f"mkdir -p {parent} && {{ ln {entry} {path} 2>/dev/null || cp {entry} {path}; }}"
