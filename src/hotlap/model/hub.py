"""Hugging Face's hub, the one place where hotlap uses the network, and local folders in its layout."""

import logging
import os
import posixpath
import re
from pathlib import Path, PurePosixPath
from typing import Any

from hotlap.errors import InputError, brief, import_extra
from hotlap.system.runtimes import switch_telemetry_off

log = logging.getLogger("hotlap")

SCHEME = "hf://"
CONFIG = "config.json"
_REPOSITORY = re.compile(r"hf://(?P<name>[^/@]+/[^/@]+)(?:@(?P<revision>refs/pr/\d+|[^/]+))?/?")
_PAGE = re.compile(
    r"(https?://)?(www\.)?(huggingface|hf)\.co/(?P<name>[^/]+/[^/?#]+)"
    r"(/(tree|blob|resolve)/(?P<revision>[^/?#]+)(?P<file>/[^?#]+\.onnx)?)?([/?#].*)?"
)
_BESIDE_A_CONFIG = ("*.safetensors", "pytorch_model*.bin", "tokenizer*.json", "preprocessor_config.json")


def download(address: str, beside: str | None = None) -> Path:
    """Fetch the addressed file, or the file named `beside` in its folder, into the hub's own cache."""
    parts = address.removeprefix(SCHEME).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{address} is not of the form hf://owner/repo[@revision], with perhaps /file.onnx after it.")
    owner, repo, file = parts
    repo, _, revision = repo.partition("@")
    if beside:
        file = posixpath.join(posixpath.dirname(file), beside)
    return _fetch(f"{owner}/{repo}", file, revision or None)


def _fetch(repository: str, file: str, revision: str | None) -> Path:
    hub = _client()
    try:
        return Path(hub.hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # the hub raises its HTTP client's errors as well as its own
        cause = brief(error.__cause__ or error, 200)  # it puts a refusal down to the connection
        raise InputError(f"Could not fetch {file} from {repository}: {cause}") from error


def _client() -> Any:
    switch_telemetry_off()
    return import_extra("huggingface_hub", "hub")


def is_repository(model: object) -> bool:
    """Whether this names a whole repository, or a folder that is laid out as one."""
    if not isinstance(model, str | os.PathLike):
        return False
    if _REPOSITORY.fullmatch(os.fspath(model)):
        return True
    folder = Path(model).expanduser()
    return (folder / CONFIG).is_file() and any(any(folder.glob(pattern)) for pattern in _BESIDE_A_CONFIG)


def meant_address(model: str) -> str | None:
    """The hf:// address for a page of the hub, or for an owner/repo that is no path here."""
    if found := _PAGE.fullmatch(model):
        revision = f"@{found['revision']}" if found["revision"] not in (None, "main") else ""
        return f"{SCHEME}{found['name']}{revision}{found['file'] or ''}"
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) and not model.lower().endswith((".onnx", ".lap"))
    return SCHEME + model if is_name and not Path(model).parent.exists() else None


def short_name(model: str) -> str:
    found = _REPOSITORY.fullmatch(model)
    return found["name"].rpartition("/")[2] if found else Path(os.path.abspath(Path(model).expanduser())).name  # noqa: PTH100


def read_config(model: str) -> dict[str, Any]:
    """A repository's config.json, without listing its files."""
    from hotlap.model.tables.formats import read_json

    found = _REPOSITORY.fullmatch(model)
    config = read_json(_fetch(found["name"], CONFIG, found["revision"]) if found else Path(model).expanduser() / CONFIG)
    return config if isinstance(config, dict) else {}


class Repository:
    """One revision's files, each fetched when it is first asked for."""

    def __init__(self, model: str) -> None:
        self.address, self._remote = model, None
        self.used: dict[str, Path] = {}
        """The files that were asked for, by name."""
        if found := _REPOSITORY.fullmatch(model):
            self._remote = found["name"]
            self.folder = _fetch(found["name"], CONFIG, found["revision"]).parent  # which is named for its commit
            try:
                self.names = sorted(_client().list_repo_files(self._remote, revision=self.folder.name))
                return
            except Exception as error:
                log.warning(
                    "Using only what was fetched of %s before, as it cannot be listed: %s", model, brief(error, 100)
                )
                self._remote = None
        else:
            self.folder = Path(model).expanduser().absolute()
        files = (file for pattern in ("*", "*/*") for file in self.folder.glob(pattern) if file.is_file())
        self.names = sorted(file.relative_to(self.folder).as_posix() for file in files)

    def path(self, name: str) -> Path:
        if name not in self.used:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or re.search(r"[\\:]", name):
                raise InputError(f"{self.address} names a file that is not its own: {name[:200]!r}")
            if self._remote and name in self.names:
                _fetch(self._remote, name, self.folder.name)
            if not (path := self.folder / name).is_file():
                raise InputError(f"{self.address} has no {name}.")
            with path.open("rb") as file:
                if file.read(32).startswith(b"version https://git-lfs"):
                    raise InputError(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
            self.used[name] = path
        return self.used[name]

    def document(self, name: str, kind: type = dict) -> Any:
        """A JSON file's content, which is empty if there is no such file."""
        from hotlap.model.tables.formats import read_json

        content = read_json(self.path(name)) if name in self.names else kind()
        if not isinstance(content, kind):
            raise InputError(f"{name} of {self.address} is damaged: it does not hold a {kind.__name__}.")
        return content
