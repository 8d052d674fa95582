"""Ask a cloud's metadata service whether this machine is about to be taken away."""

import urllib.error
import urllib.request
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import msgspec
from msgspec import Struct

from checkpace._core.errors import InputError, quote

T = TypeVar("T")
_ADDRESS = "http://169.254.169.254"
_LARGEST_BYTES = 2**20
_TIMEOUT_S = 2
# Azure starts its service on the first request, which can take two minutes.
_AZURE_TIMEOUT_S = 130
# Freeze is left out, since the machine keeps its memory through it.
_AZURE_ENDINGS = ("Preempt", "Terminate", "Reboot", "Redeploy")


class _AwsAction(Struct):
    action: str
    time: str


class _AzureEvent(Struct, rename="pascal"):
    event_type: str
    resources: list[str]


class _AzureEvents(Struct, rename="pascal"):
    events: list[_AzureEvent]


def read_aws(reply: bytes) -> bool:
    """Tell whether a spot instance action ends this machine."""
    return _decoded(reply, _AwsAction).action in ("stop", "terminate", "hibernate")


def read_gcp(reply: bytes) -> bool:
    """Tell whether the reply says that this machine is preempted."""
    word = reply.strip()
    if word not in (b"TRUE", b"FALSE"):
        raise InputError(f"the reply is {quote(word.decode(errors='replace'))}, not TRUE or FALSE")
    return word == b"TRUE"


def read_azure(reply: bytes) -> set[str]:
    """Return the names of the machines that are about to end."""
    return {
        name.lower()
        for event in _decoded(reply, _AzureEvents).events
        if event.event_type in _AZURE_ENDINGS
        for name in event.resources
    }


def _decoded(reply: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(reply, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"the reply is not understood: {error}") from None


class MetadataClient:
    """A client of the metadata service, with one method for each cloud.

    Each tells whether a notice stands, or raises OSError, ValueError or HTTPException.
    """

    def __init__(self, endpoint: str | None) -> None:
        self._endpoint = (endpoint or _ADDRESS).rstrip("/")
        # With these handlers alone it uses no proxy, and follows no redirect.
        self._opener = urllib.request.OpenerDirector()
        for handler in ("HTTPHandler", "HTTPErrorProcessor", "HTTPDefaultErrorHandler"):
            self._opener.add_handler(getattr(urllib.request, handler)())

    def aws(self) -> bool:
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
        secret = self._ask("/latest/api/token", lifetime, "PUT")
        token = {"X-aws-ec2-metadata-token": secret.decode().strip()}
        try:
            reply = self._ask("/latest/meta-data/spot/instance-action", token)
        except urllib.error.HTTPError as error:
            if error.code == 404:
                return False
            raise
        return read_aws(reply)

    def gcp(self) -> bool:
        reply = self._ask("/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"})
        return read_gcp(reply)

    def azure(self) -> bool:
        # This must stay a GET, since a POST would approve the event.
        path = "/metadata/scheduledevents?api-version=2020-07-01"
        ending = read_azure(self._ask(path, {"Metadata": "true"}, timeout_s=_AZURE_TIMEOUT_S))
        return bool(ending) and self._name in ending

    @cached_property
    def _name(self) -> str:
        """This machine's name. Azure also lists the events of the machines beside it."""
        path = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"
        return self._ask(path, {"Metadata": "true"}).decode().strip().lower()

    def _ask(
        self, path: str, headers: dict[str, str], method: str = "GET", timeout_s: float = _TIMEOUT_S
    ) -> bytes:
        request = urllib.request.Request(self._endpoint + path, headers=headers, method=method)
        with self._opener.open(request, timeout=timeout_s) as reply:
            return bytes(reply.read(_LARGEST_BYTES))


CLOUDS: dict[str, Callable[[MetadataClient], bool]] = {
    "aws": MetadataClient.aws,
    "gcp": MetadataClient.gcp,
    "azure": MetadataClient.azure,
}
