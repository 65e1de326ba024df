"""hf://owner/repo/file.onnx: the one place where hotlap uses the network."""

import posixpath
from pathlib import Path

from hotlap.errors import InputError, brief, import_extra
from hotlap.system.runtimes import switch_telemetry_off

SCHEME = "hf://"


def download(address: str, beside: str | None = None) -> Path:
    """Fetch the addressed file, or the file named `beside` in its folder, into the hub's own cache."""
    parts = address.removeprefix(SCHEME).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{address} is not of the form hf://owner/repo/file.onnx or hf://owner/repo@revision/file.")
    owner, repo, file = parts
    repo, _, revision = repo.partition("@")
    if beside:
        file = posixpath.join(posixpath.dirname(file), beside)
    switch_telemetry_off()
    hub = import_extra("huggingface_hub", "hub")
    try:
        return Path(hub.hf_hub_download(f"{owner}/{repo}", file, revision=revision or None))
    except Exception as error:  # the hub raises its HTTP client's errors as well as its own
        raise InputError(f"Could not fetch {file} from {owner}/{repo}: {brief(error, 200)}") from error
