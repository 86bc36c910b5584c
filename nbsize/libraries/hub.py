"""Single files from the Hugging Face hub, through its own client, cache and login."""

import re
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from nbsize.libraries.extras import require
from nbsize.records.errors import one_line

PREFIX = "hf://"
_WORD = r"\w[\w.-]*"
_REPOSITORY = rf"{_WORD}(?:/{_WORD})?"
_ADDRESS = re.compile(
    rf"{PREFIX}(?P<name>{_REPOSITORY})(?:@(?P<revision>refs/pr/\d+|[^/@\s]+))?"
    rf"(?P<path>(?:/{_WORD})*)/?",
    re.ASCII,
)
_LIKE_A_NAME = re.compile(
    rf"(?:https?:/+(?:huggingface|hf)\.co/|hf:/?)?({_REPOSITORY}(?:@[\w.-]+)?)", re.ASCII
)
_FILE_SUFFIXES = (".safetensors", ".bin", ".ckpt", ".pt", ".pth", ".json", ".gguf", ".onnx", ".py")
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def hint(missing_path: str) -> str:
    """A sentence for the error about a missing path, if a model on the hub may have been meant."""
    name = _LIKE_A_NAME.fullmatch(missing_path)
    if name is None or missing_path.endswith(_FILE_SUFFIXES):
        return ""
    return f" For a model on the Hugging Face hub, write {PREFIX}{name[1]}."


def is_name(text: str) -> bool:
    return re.fullmatch(_REPOSITORY, text, re.ASCII) is not None


def parse_address(address: str) -> tuple["Repository", str]:
    """The repository, and the path inside it."""
    parts = _ADDRESS.fullmatch(address)
    if parts is None:
        raise ValueError(
            f"Cannot read {address}: write {PREFIX}org/name, {PREFIX}org/name@revision or "
            f"{PREFIX}org/name@revision/folder."
        )
    revision = parts["revision"] and unquote(parts["revision"])
    return Repository(parts["name"], revision), parts["path"].lstrip("/")


class Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision
        self.address = f"{PREFIX}{name}@{revision}" if revision else f"{PREFIX}{name}"
        #: Why the hub gave no answer. Once it is set, files come from the local cache alone.
        self.failure: Exception | None = None

    def fetch(self, file: str) -> Path | None:
        """None if there is no such file, or if the hub failed, which sets ``failure``."""
        client = require("huggingface_hub", f"Reading {self.address}")
        try:
            # The client's parts are imported when they are first looked up.
            download, is_offline = client.hf_hub_download, self.failure is not None
            with _without_waiting():
                return Path(
                    download(self.name, file, revision=self.revision, local_files_only=is_offline)
                )
        except Exception as error:
            self.failure = self.failure or self._explain(client, error)
            return None

    def _explain(self, client: Any, error: Exception) -> Exception | None:
        """None if all that is wrong is that the repository lacks the file."""
        errors = require("huggingface_hub.errors", f"Reading {self.address}")
        # The client reports most failures as a miss in its cache, with the real one as the cause.
        is_cache_miss = isinstance(error, errors.LocalEntryNotFoundError)
        cause = (error.__cause__ or error) if is_cache_miss else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        kind: type[Exception] = ConnectionError
        if isinstance(cause, errors.HFValidationError):
            kind, why = ValueError, "that is not a valid name for a repository."
        elif isinstance(cause, errors.GatedRepoError):
            page = f"{client.constants.ENDPOINT}/{self.name}"
            kind, why = PermissionError, f"it is gated. Ask for access at {page}, then {_LOG_IN}."
        elif isinstance(cause, errors.RepositoryNotFoundError):
            kind = FileNotFoundError
            why = f"the hub has no such model. Check the name, and if it is private, {_LOG_IN}."
        elif isinstance(cause, errors.RevisionNotFoundError):
            kind, why = FileNotFoundError, f"the model has no revision {self.revision!r}."
        elif status == 404 or (isinstance(cause, errors.EntryNotFoundError) and not is_cache_miss):
            return None
        elif status in (401, 403):
            kind = PermissionError
            why = f"the hub refused access (HTTP {status}). Check the name, and {_LOG_IN}."
        elif status == 429:
            why = (
                f"the hub is limiting your requests (HTTP 429). {_when_to_retry(cause)}, or "
                f"{_LOG_IN} for a higher limit."
            )
        elif status is not None and status >= 500:
            why = f"the hub is out of service (HTTP {status}). {_when_to_retry(cause)}."
        elif isinstance(cause, errors.OfflineModeIsEnabled) or client.constants.HF_HUB_OFFLINE:
            why = "HF_HUB_OFFLINE is set, and its config is not in the local cache."
        else:
            why = (
                f"the hub could not be reached ({one_line(cause)}), and its config is not in the "
                "local cache. If you are offline, pass a config.json."
            )
        failure = kind(f"Cannot read {self.address}: {why}")
        failure.__cause__ = error
        return failure


def _without_waiting() -> AbstractContextManager[None]:
    """Left alone, the client sleeps between retries for half a minute, or until a limit resets."""
    # It imports torch, which reading a checkpoint must not need.
    from nbsize.introspect.patching import diverted

    def once(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs | {"max_retries": 0})

    http, name = sys.modules.get("huggingface_hub.utils._http"), "_http_backoff_base"
    return diverted(http, name, once) if hasattr(http, name) else nullcontext()


def _when_to_retry(error: Any) -> str:
    headers = error.response.headers
    reset = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    seconds = reset[1] if reset else headers.get("Retry-After", "")
    return f"Wait {seconds} s and try again" if seconds.isdecimal() else "Wait and try again"
