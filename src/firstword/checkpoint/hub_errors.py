"""Says why a request to the Hugging Face hub failed, and what to do about it."""

import errno
import os

from firstword.errors import ModelError

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


def explain(cause: Exception, repo: str, revision: str, filename: str = "") -> ModelError:
    """Turns an error of the hub client into ours. `filename` is the file that was asked for."""
    from huggingface_hub import constants, errors

    what = f"{filename} of {repo}" if filename else repo
    # For a file, the client wraps most refusals in an error that speaks only of its cache.
    refusal = cause if hasattr(cause, "response") else cause.__cause__
    response = getattr(refusal, "response", None)
    status = 0 if response is None else response.status_code
    has_token = response is not None and "Authorization" in response.request.headers
    said = "" if response is None else response.headers.get("X-Error-Message", "").rstrip(".")
    said = f" ({said})" if said else ""

    # The hub answers a valid token with 403 or 404, and never with 401.
    if status == 401 and has_token:
        remedy = "Run `hf auth logout`, and then `hf auth login` if the model is private or gated."
        if os.environ.get("HF_TOKEN"):
            remedy = "Set HF_TOKEN to a new token, or unset it if the model is public."
        problem = f"The hub rejects your token as invalid or expired{said}. {remedy}"
    elif isinstance(refusal, errors.GatedRepoError) and has_token:
        problem = (
            f"{repo} is gated, and your token's account has not been let in{said}. "
            f"Ask for access at {constants.ENDPOINT}/{repo}."
        )
    elif isinstance(refusal, errors.GatedRepoError):
        problem = (
            f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, then run "
            "`hf auth login` or set HF_TOKEN."
        )
    elif isinstance(refusal, errors.DisabledRepoError):
        problem = f"The hub has disabled {repo}. Give another model."
    elif isinstance(refusal, errors.RevisionNotFoundError):
        problem = f"{repo} has no revision {revision!r}. Check --revision."
    elif status == 403 and has_token:
        problem = (
            f"Your token has no right to read {what}{said}. Give it read access, to gated "
            f"repositories too, at {constants.ENDPOINT}/settings/tokens."
        )
    elif isinstance(refusal, errors.RemoteEntryNotFoundError):
        problem = f"The hub does not have {what}. Try again, or give another --revision."
    elif status in (401, 403, 404) or isinstance(cause, errors.HFValidationError):
        at = "" if revision == "main" else f" at revision {revision!r}"
        problem = (
            f"{repo} is not a local folder, and the hub does not offer it{at}. "
            "Check the name; a private model needs HF_TOKEN."
        )
    elif status == 429:
        login = "" if has_token else " Setting HF_TOKEN raises the limit."
        problem = (
            f"Cannot download {what}: the hub's rate limit has been reached (HTTP 429). "
            f"Try again in a few minutes.{login}"
        )
    elif status >= 500:
        problem = f"Cannot download {what}: the hub failed (HTTP {status}). Try again later."
    elif constants.HF_HUB_OFFLINE:
        problem = f"{what} has not been downloaded, and HF_HUB_OFFLINE is set. Unset it."
    elif isinstance(cause, OSError) and cause.errno in _DISK_ERRORS:
        problem = (
            f"Cannot save {what}: {cause}. Make room, or set HF_HUB_CACHE to a folder that can "
            "be written."
        )
    else:
        reason = (str(cause) or type(cause).__name__).splitlines()[0].rstrip(".")
        problem = f"Cannot download {what}: {reason}. Check the connection, or give a local folder."
    return ModelError(problem)
