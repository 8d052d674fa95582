"""What an S3 server's error means. Its code decides, as one HTTP status has many meanings.

The codes are those of the S3 API reference, under "Error responses", unless a server is named.
"""

import errno
import re

_PASSING = {
    "InternalError",
    "ServiceUnavailable",
    "SlowDown",
    "Throttling",
    "RequestLimitExceeded",
    "TemporaryRedirect",
    # Another request for the same name was in progress. These are 409s.
    "OperationAborted",
    "ConditionalRequestConflict",
    # The request stalled, or was damaged, on its way. These are 400s, and one 403.
    "RequestTimeout",
    "IncompleteBody",
    "BadDigest",
    "XAmzContentSHA256Mismatch",
    "RequestTimeTooSkewed",
    # The next request is signed anew, and a role's credentials are renewed.
    "ExpiredToken",
    "TokenRefreshRequired",
}
UPLOAD_LOST = {"NoSuchUpload", "InvalidPart"}
"""A server that was restarted has forgotten the upload, which can begin again."""

_LASTING = {
    "NoSuchKey": errno.ENOENT,
    "NotFound": errno.ENOENT,
    # Not ENOENT, or a misspelt bucket would pass for a run that has no checkpoints yet.
    "NoSuchBucket": errno.EACCES,
    "AccessDenied": errno.EACCES,
    "NotImplemented": errno.ENOTSUP,
    "EntityTooLarge": errno.EFBIG,
    "InsufficientCapacity": errno.ENOSPC,  # S3 on Outposts, and Ceph.
    "XMinioStorageFull": errno.ENOSPC,
}


def error_code(message: str) -> str | None:
    """Find the code in a reply's body, or in obstore's report of a name that was not deleted."""
    found = re.search(r"<Code>(\w+)</Code>|\(code: (\w+)\)", message)
    return (found[1] or found[2]) if found else None


def errno_of(message: str) -> int | None:
    """Return EIO for a reply that is worth a retry, and None if the message holds no reply."""
    code = error_code(message)
    if code in _PASSING or code in UPLOAD_LOST:
        return errno.EIO
    if code in _LASTING:
        return _LASTING[code]
    # Amazon has no quotas. The others say QuotaExceeded, XMinioAdminBucketQuotaExceeded and so on.
    if code and "QuotaExceeded" in code:
        return errno.EDQUOT
    if "redirect without LOCATION" in message:
        # The bucket is in another region.
        return errno.EACCES
    status = re.search(r"status code: (\d{3})", message)
    return _errno_of_status(int(status[1]), has_code=bool(code)) if status else None


def _errno_of_status(status: int, *, has_code: bool) -> int:
    if status == 507:
        return errno.ENOSPC
    if status >= 500 or status in (408, 429):
        return errno.EIO
    # The reply to a HEAD has no body, and so no code. Its 400 may well be a RequestTimeout.
    if not has_code and status in (400, 409):
        return errno.EIO
    if not has_code and status == 404:
        return errno.ENOENT
    return errno.EACCES
