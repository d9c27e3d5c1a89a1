"""Fetch one verified file of the data set through the Hugging Face cache."""

import hashlib
import logging
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

from optax_ts.training.errors import UserError

REPOSITORY = "uoft-cs/cifar10"
REVISION = "0b2714987fa478483af9968de7c934580d0bb9a2"


def fetch(filename: str, sha256: str) -> Path:
    """Return the cached file, after downloading it if it is absent or damaged."""
    cached = None
    # The client logs two lines for each attempt to resume. The outcome is reported here instead.
    logger = logging.getLogger("huggingface_hub.file_download")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        cached = try_to_load_from_cache(
            REPOSITORY, filename, revision=REVISION, repo_type="dataset"
        )
        if isinstance(cached, str) and _sha256(cached) == sha256:
            return Path(cached)
        # Forcing replaces a damaged copy, and skips 23 s of retries when there is no network.
        path = hf_hub_download(
            REPOSITORY, filename, revision=REVISION, repo_type="dataset", force_download=True
        )
        if _sha256(path) == sha256:
            return Path(path)
        problem = f"{filename} from {constants.ENDPOINT} has the wrong checksum; run again"
    except Exception as error:  # Errors of the client's HTTP and Xet libraries share no base.
        problem = _explain(error)
    finally:
        logger.setLevel(level)
    task = "replace the damaged cached copy of" if isinstance(cached, str) else "download"
    raise UserError(f"Cannot {task} CIFAR-10: {problem}, or pass `data_dir` with a local copy.")


def _sha256(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _explain(error: BaseException) -> str:
    """Return "cause; remedy"."""
    if isinstance(error, ValueError):  # A forced download wraps the failure of its first request.
        error = error.__cause__ or error
    if isinstance(error, OfflineModeIsEnabled):
        return "offline mode is on; unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE"
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        transient = status >= 500 or status in (408, 429)
        remedy = "try again later" if transient else "check HF_ENDPOINT and your Hugging Face login"
        return f"{constants.ENDPOINT} answered HTTP {status}; {remedy}"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return (
            f"the cache {constants.HF_HUB_CACHE!r} is unusable ({error.strerror}); "
            "set HF_HUB_CACHE to a writable folder with free space"
        )
    detail = str(error).strip().split("\n")[0].split(". ")[0].rstrip(".") or type(error).__name__
    return (
        f"the connection to {constants.ENDPOINT} failed ({detail}); "
        "check your network and run again"
    )
