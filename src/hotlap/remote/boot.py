"""The `__main__` of the archive that carries hotlap to a target: python hotlap.zip CODE_FOLDER [CACHE_FOLDER].

It may meet an old Python with nothing installed, so it imports only the standard library until it has checked both.
"""

import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

_OLDEST_PYTHON = (3, 11)


def _numbers(version: str) -> "list[int]":
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def _lacking(needs: "list[list[str]]") -> "list[tuple[str, str]]":
    """For each package that is absent or too old: what to say, and what to install."""
    from importlib import metadata

    found = []
    for module, package, least in needs:
        wanted = f'"{package}>={least}"' if least else package
        if importlib.util.find_spec(module) is None:
            found.append((package, wanted))
            continue
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:  # a vendor's build has another name
            continue
        if _numbers(version) < _numbers(least):
            found.append((f"{package} {least} or later (it has {version})", wanted))
    return found


def _obstacle(needs: "list[list[str]]") -> str:
    if sys.version_info < _OLDEST_PYTHON:
        version = sys.version.split()[0]
        return f"{sys.executable} is Python {version}, and hotlap needs 3.11 or later. Name one with --remote-python."
    lacking = _lacking(needs)
    if not lacking:
        return ""
    return (
        f"{sys.executable} lacks {', '.join(said for said, _ in lacking)}. Name another Python with --remote-python, "
        f"or run this there: {sys.executable} -m pip install {' '.join(wanted for _, wanted in lacking)}"
    )


def _matches(archive: str, folder: Path) -> bool:
    files = [file for file in folder.rglob("*") if "__pycache__" not in file.parts and file.is_file()]
    found = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
    with zipfile.ZipFile(archive) as code:
        return found == {name: code.read(name) for name in code.namelist()}


def _unpack(archive: str, folder: Path) -> None:
    """Once, so that later runs find their bytecode."""
    if folder.is_dir() and not _matches(archive, folder):
        shutil.rmtree(folder)
    if not folder.is_dir():
        scratch = tempfile.mkdtemp(dir=str(folder.parent))
        try:
            with zipfile.ZipFile(archive) as code:
                code.extractall(scratch)
            Path(scratch).rename(folder)
        except OSError:
            shutil.rmtree(scratch, ignore_errors=True)
            if not folder.is_dir():  # else another run was quicker
                raise
    os.utime(str(folder))


def main() -> None:
    job = json.loads(Path("job.json").read_text())
    Path("out").mkdir()
    obstacle = _obstacle(job["needs"] + [need for need in job["if_present"] if importlib.util.find_spec(need[0])])
    if obstacle:
        Path("out", "result.json").write_text(json.dumps({"failure": obstacle, "exit_status": 3}))
        return
    code = Path(sys.argv[1]).resolve()
    _unpack(sys.argv[0], code)
    sys.path[0] = str(code)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")]))
    for cache in sys.argv[2:]:
        Path(cache).mkdir(exist_ok=True)
        os.utime(cache)
        os.environ.setdefault("HOTLAP_CACHE", str(Path(cache).resolve()))
    # Here they go with the job's folder, even when it is killed.
    Path("tmp").mkdir()
    tempfile.tempdir = os.environ["TMPDIR"] = str(Path("tmp").resolve())
    importlib.import_module("hotlap.api.agent").perform(job)


if __name__ == "__main__":
    main()
