"""What every command shares: --json, --verbose, and turning errors into exit statuses."""

import json
import math
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from hotlap.errors import HotlapError, InputError, brief

SCHEMA_VERSION = 1
INTERRUPTED = 130

JsonFlag = Annotated[bool, typer.Option("--json", help="Write one JSON object to stdout, and nothing else there.")]
VerboseFlag = Annotated[bool, typer.Option("--verbose", help="Add the traceback to errors.")]


@dataclass
class Outcome:
    """What a command hands back: its JSON document and its exit status."""

    document: dict[str, Any]
    exit_status: int = 0


@contextmanager
def command(as_json: bool, verbose: bool) -> Iterator[Outcome]:
    """Run a command's body. With --json, whatever the body or a runtime prints goes to stderr."""
    outcome = Outcome({})
    try:
        with _stdout_to_stderr(as_json):
            yield outcome
    except KeyboardInterrupt:
        outcome = _failure("Interrupted.", INTERRUPTED, verbose)
    except HotlapError as error:
        outcome = _failure(str(error), error.exit_status, verbose)
    except OSError as error:
        cause = f"{error.strerror}: {error.filename}" if error.strerror and error.filename else brief(error)
        outcome = _failure(cause, InputError.exit_status, verbose)
    except RuntimeError as error:
        if "home directory" not in str(error):  # pathlib has no kind of error for it
            raise
        outcome = _failure("A path starts with ~, and that user has no home folder. Give it in full.", 2, verbose)
    if as_json:
        print(json.dumps(_finite({"schema_version": SCHEMA_VERSION, **outcome.document}), indent=1))
    if outcome.exit_status:
        raise typer.Exit(outcome.exit_status)


def _failure(message: str, exit_status: int, verbose: bool) -> Outcome:
    if verbose:
        traceback.print_exc()
    print(f"hotlap: {message}", file=sys.stderr)
    return Outcome({"failure": message, "exit_status": exit_status}, exit_status)


@contextmanager
def _stdout_to_stderr(active: bool) -> Iterator[None]:
    if not active:
        yield
        return
    sys.stdout.flush()
    saved = os.dup(1)  # native libraries write to the descriptor, not to sys.stdout
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value
