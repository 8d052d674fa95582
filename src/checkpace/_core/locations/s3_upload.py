"""The requests of an S3 multipart upload, each of which can be repeated alone.

obstore has no call for one part, and drops a whole upload at the first RequestTimeout. So botocore
signs and sends these. It is used below its client, whose start-up and copies would hold the GIL.
"""

# mypy: disable-error-code="import-untyped"

import errno
import os
import re
import ssl
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs, quote, unquote
from xml.sax.saxutils import escape, unescape

import obstore
import pytimeparse2
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, SSLError
from botocore.httpsession import URLLib3Session
from botocore.session import Session
from botocore.utils import get_environ_proxies
from obstore.store import S3Store

from checkpace._core.locations import s3_errors
from checkpace._core.locations.base import UploadLost

# obstore works out the address from the first five, and the rest are applied here.
_KNOWN_OPTIONS = {
    "bucket",
    "endpoint",
    "region",
    "default_region",
    "virtual_hosted_style_request",
    "access_key_id",
    "secret_access_key",
    "session_token",
    "allow_http",
    "timeout",
}
# obstore obeys these too. An upload that ignored them might, for one, go unencrypted.
_OTHER_VARIABLES = re.compile(
    "AWS_(SERVER_SIDE_|SSE_|CHECKSUM_|REQUEST_PAYER|S3_EXPRESS|SKIP_SIGNATURE|TOKEN|PROXY_"
    "|METADATA_ENDPOINT|IMDSV1_|ENDPOINT_URL_STS|DEFAULT_CONTENT_TYPE|TIMEOUT)"
)


class Unsupported(Exception):
    """Only obstore can upload with these options, credentials or certificates."""


class Connection:
    """What the uploads to one location share. `store` is the whole bucket, with no prefix."""

    def __init__(self, store: S3Store, connections: int) -> None:
        options: dict[str, Any] = {**store.config, **(store.client_options or {})}
        if (
            options.keys() - _KNOWN_OPTIONS
            or store.credential_provider
            or any(map(_OTHER_VARIABLES.match, os.environ))
        ):
            raise Unsupported
        self.store = store
        self.credentials = _credentials(options)
        trusted = ssl.get_default_verify_paths()
        url, _ = _address(store, "any")
        self.http = URLLib3Session(
            # obstore trusts the system's certificates, and botocore by itself only its own.
            verify=trusted.cafile or True,
            proxies=get_environ_proxies(url),
            timeout=pytimeparse2.parse(options.get("timeout", "30s")) or 30,
            max_pool_connections=connections,
        )


class Upload:
    """One object's upload. Making this begins it."""

    def __init__(self, connection: Connection, key: str) -> None:
        self._connection = connection
        self._url, self._region = _address(connection.store, key)
        try:
            reply = self._send("POST", "uploads")
        except OSError as error:
            refused = s3_errors.errno_of(str(error)) == errno.EACCES
            if refused or isinstance(error.__cause__, SSLError):
                raise Unsupported from error
            raise
        if not (found := re.search(r"<UploadId>(.+?)</UploadId>", reply.text)):
            raise OSError("The server's reply names no upload")
        self._query = f"uploadId={quote(unescape(found[1]), safe='')}"

    def send_part(self, number: int, data: memoryview) -> str:
        """Return the part's ETag. Parts are numbered from 1."""
        reply = self._send("PUT", f"partNumber={number}&{self._query}", data)
        if not (etag := reply.headers.get("ETag")):
            raise OSError("The server's reply has no ETag")
        return str(etag)

    def complete(self, etags: Sequence[str]) -> None:
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(etag)}</ETag></Part>"
            for number, etag in enumerate(etags, start=1)
        )
        body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>"
        reply = self._send("POST", self._query, body.encode())
        # S3 sends its 200 before it has joined the parts, so the status proves nothing.
        if "</CompleteMultipartUploadResult>" not in reply.text:
            raise OSError("The server's reply does not say that the upload is complete")

    def abort(self) -> None:
        self._send("DELETE", self._query)

    def _send(self, method: str, query: str, body: bytes | memoryview = b"") -> Any:
        request = AWSRequest(method, f"{self._url}?{query}", data=body)
        try:
            credentials = self._connection.credentials.get_frozen_credentials()
            S3SigV4Auth(credentials, "s3", self._region).add_auth(request)
            reply = self._connection.http.send(request.prepare())
        except BotoCoreError as error:
            raise OSError(errno.EIO, str(error)) from error
        code = s3_errors.error_code(reply.text)
        if code in s3_errors.UPLOAD_LOST:
            raise UploadLost(f"The server has lost the upload ({code})")
        if code or reply.status_code >= 300:
            # Worded as obstore's are, so that s3_errors reads both.
            raise OSError(f"The server answered with status code: {reply.status_code} {reply.text}")
        return reply


def _address(store: S3Store, key: str) -> tuple[str, str]:
    """Return an object's URL and region, taken from obstore so that it later reads the same one."""
    url, _, query = obstore.sign(store, "PUT", key, timedelta(seconds=1)).partition("?")
    # Were the name spelt in another way there, the file would go where no reader looks.
    if not unquote(url).endswith(f"/{key}"):
        raise Unsupported
    # The scope is KEY/DATE/REGION/s3/aws4_request.
    return url, parse_qs(query)["X-Amz-Credential"][0].split("/")[-3]


def _credentials(options: Mapping[str, str]) -> Any:
    """Look where obstore looks: the options, the environment, and then the machine's role."""
    key, secret, token = (
        options.get(name) or os.environ.get(f"AWS_{name.upper()}")
        for name in ("access_key_id", "secret_access_key", "session_token")
    )
    if key and secret:
        return Credentials(key, secret, token)
    # A profile in ~/.aws may be someone else, and obstore reads none.
    no_files = (None, None, os.devnull, None)
    session = Session(
        {"profile": (None, None, None, None), "config_file": no_files, "credentials_file": no_files}
    )
    try:
        credentials = session.get_credentials()
    except BotoCoreError as error:
        raise Unsupported from error
    if credentials is None:
        raise Unsupported
    return credentials
