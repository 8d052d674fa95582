"""Errors planted by a proxy, which stands before a real S3 server or the GCS emulator."""

import errno
import json
import math
import os
import random
import time
from datetime import timedelta

import botocore.session
import obstore
import pytest
from obstore.store import S3Store

from checkpace._core.locations import open_location
from tests.support.object_stores import BUCKET
from tests.support.proxy import Fault, proxy_to, s3_error

pytestmark = pytest.mark.slow
MB = 2**20
DATA = memoryview(random.Random(0).randbytes(50 * MB))


def any_request(request):
    return True


@pytest.fixture
def s3_proxy(s3, monkeypatch):
    with proxy_to(s3.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


def s3_location(retry_s=30, **options):
    # With no retries in the client, each planted error reaches checkpace.
    options = {"retry_config": {"max_retries": 0}} | options
    return open_location(f"s3://{BUCKET}/403 Forbidden é%#/{os.urandom(4).hex()}", options, retry_s)


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (400, "RequestTimeout"),
        (400, "IncompleteBody"),
        (400, "ExpiredToken"),
        (403, "RequestTimeTooSkewed"),
        (409, "OperationAborted"),
        (429, "SomeLimit"),
        (500, "InternalError"),
        (503, "SlowDown"),
        (None, "Dropped"),
    ],
)
def test_s3_errors_that_pass(s3_proxy, status, code):
    place = s3_location()

    def despite_one(call):
        s3_proxy.faults[:] = [Fault(any_request, status, s3_error(code))]
        return call()

    despite_one(lambda: place.put("a", b"mine"))
    assert despite_one(lambda: place.get("a")) == b"mine"
    assert despite_one(place.entries).files == {"a": 4}
    despite_one(lambda: place.delete(["a"]))
    assert (place.retries, place.entries().files) == (4, {})
    assert place.throttled == (4 if status in (429, 503) else 0)


def test_a_400_with_no_body_passes(s3_proxy):
    place = s3_location()
    place.put("a", b"mine")
    s3_proxy.faults.append(Fault(any_request, 400))
    assert (place.size("a"), place.retries) == (4, 1)


@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [
        (403, "AccessDenied", errno.EACCES),
        (400, "InvalidBucketName", errno.EACCES),
        (404, "NoSuchBucket", errno.EACCES),
        (501, "NotImplemented", errno.ENOTSUP),
        (403, "QuotaExceeded", errno.EDQUOT),
        (400, "XMinioAdminBucketQuotaExceeded", errno.EDQUOT),
        (507, "XMinioStorageFull", errno.ENOSPC),
        (507, "SomethingElse", errno.ENOSPC),
    ],
)
def test_s3_errors_that_last(s3_proxy, status, code, expected):
    s3_proxy.faults.append(Fault(any_request, status, s3_error(code)))
    with pytest.raises(OSError, match=f"{status} {code}") as raised:
        s3_location().put("a", b"mine")
    assert (raised.value.errno, len(s3_proxy.requests)) == (expected, 1)


def third_part(request):
    return "partNumber=3&" in request.path


def completion(request):
    return request.method == "POST" and "uploadId" in request.path


def uploads_begun(proxy):
    return [request for request in proxy.requests if "?uploads" in request.path]


@pytest.mark.parametrize(
    ("status", "code"), [(400, "RequestTimeout"), (503, "SlowDown"), (None, "Dropped")]
)
def test_an_s3_part_is_sent_again_alone(s3_proxy, status, code):
    s3_proxy.faults.append(Fault(third_part, status, s3_error(code), times=5))
    place = s3_location()
    place.write("a", DATA)
    assert s3_proxy.bytes_received == pytest.approx(len(DATA) + 5 * 8 * MB, abs=MB)
    assert (place.retries, place.get("a") == DATA) == (5, True)


@pytest.mark.parametrize(
    ("status", "body"), [(200, s3_error("InternalError")), (200, b" "), (None, b"")]
)
def test_a_completion_that_fails_sends_no_part_again(s3_proxy, status, body):
    s3_proxy.faults.append(Fault(completion, status, body))
    place = s3_location()
    place.write("a", DATA)
    assert s3_proxy.bytes_received == pytest.approx(len(DATA), abs=MB)
    assert (place.retries, place.get("a") == DATA) == (1, True)


def test_a_completion_whose_reply_is_lost(s3_proxy):
    s3_proxy.faults.append(Fault(completion, None, after_server=True))
    place = s3_location()
    place.write("a", DATA)
    assert place.get("a") == DATA


def test_an_upload_that_the_server_has_lost_begins_again(s3_proxy):
    s3_proxy.faults.append(Fault(third_part, 404, s3_error("NoSuchUpload")))
    place = s3_location()
    place.write("a", DATA)
    assert (len(uploads_begun(s3_proxy)), place.get("a") == DATA) == (2, True)


@pytest.mark.parametrize(
    ("status", "code", "expected", "least_s"),
    [(400, "RequestTimeout", errno.EIO, 2), (403, "QuotaExceeded", errno.EDQUOT, 0)],
)
def test_an_s3_upload_that_is_given_up_is_aborted(s3, s3_proxy, status, code, expected, least_s):
    s3_proxy.faults.append(Fault(third_part, status, s3_error(code), times=math.inf))
    place, began = s3_location(retry_s=2), time.monotonic()
    with pytest.raises(OSError, match=f"{status} {code}") as raised:
        place.write("a", DATA)
    assert time.monotonic() - began >= least_s
    assert (raised.value.errno, raised.value.filename) == (expected, f"{place.url}/a")
    assert (len(uploads_begun(s3_proxy)), place.entries().files) == (1, {})
    client = botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=s3.env["AWS_ENDPOINT_URL"],
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
    )
    upload = next(filter(third_part, s3_proxy.requests)).path.partition("uploadId=")[2]
    waiting = client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])
    assert upload not in [entry["UploadId"] for entry in waiting]


@pytest.mark.parametrize("through", ["option", "environment"])
def test_an_option_that_only_obstore_knows_is_obeyed(s3_proxy, monkeypatch, through):
    options = {"request_payer": True} if through == "option" else {}
    if through == "environment":
        monkeypatch.setenv("AWS_REQUEST_PAYER", "true")
    s3_proxy.faults.append(Fault(third_part, 503, s3_error("SlowDown"), times=5))
    place = open_location(f"s3://{BUCKET}/{through}", options)
    place.write("a", DATA)
    (begun,) = uploads_begun(s3_proxy)
    assert begun.headers["x-amz-request-payer"] == "requester"
    assert place.get("a") == DATA


def test_a_role_is_used_and_a_profile_is_not(s3_proxy, monkeypatch, tmp_path):
    # The proxy plays the agent that gives a container its role's credentials.
    role = {"AccessKeyId": "dummy", "SecretAccessKey": "dummy", "Token": ""}
    role = json.dumps(role | {"Expiration": "2999-01-01T00:00:00Z"}).encode()
    s3_proxy.faults.append(Fault(lambda request: request.path == "/role", 200, role, math.inf))
    s3_proxy.faults.append(Fault(third_part, 400, s3_error("RequestTimeout")))
    (tmp_path / "token").write_text("dummy")
    (tmp_path / "keys").write_text("[other]\naws_access_key_id=a\naws_secret_access_key=b\n")
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{s3_proxy.url}/role")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "other")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    # An obstore that knew no such role would ask a metadata address. Find out with it on loopback.
    store = S3Store(BUCKET, metadata_endpoint=s3_proxy.url, client_options={"allow_http": True})
    obstore.sign(store, "GET", "a", timedelta(seconds=1))
    assert [request.path for request in s3_proxy.requests] == ["/role"]
    place = s3_location()
    place.write("a", DATA)
    assert (len(uploads_begun(s3_proxy)), place.get("a") == DATA) == (1, True)


@pytest.fixture
def gs_proxy(gs, monkeypatch):
    with proxy_to(int(os.environ["STORAGE_EMULATOR_HOST"].rpartition(":")[2])) as proxy:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", proxy.url)
        yield proxy


def gs_location(retry_s=30, **options):
    return open_location(f"gs://{BUCKET}/{os.urandom(4).hex()}", options, retry_s)


def gs_error(status, message):
    return json.dumps({"error": {"code": status, "message": message}}).encode()


def third_gs_part(request):
    return request.headers.get("content-range", "").startswith(f"bytes {32 * MB}-")


def test_a_gs_part_that_times_out_is_sent_again_alone(gs_proxy):
    gs_proxy.faults.append(Fault(third_gs_part, None, delay_s=4))
    place = gs_location(requests_timeout=3)
    place.write("a", DATA)
    assert place.retries == 1
    assert gs_proxy.bytes_received == pytest.approx(len(DATA) + 16 * MB, abs=MB)
    assert place.get("a") == DATA


@pytest.mark.parametrize(
    ("status", "message"), [(410, "Gone"), (404, "Not Found"), (403, "Rate Limit Exceeded")]
)
def test_gs_errors_that_pass(gs_proxy, status, message):
    gs_proxy.faults.append(Fault(third_gs_part, status, gs_error(status, message)))
    place = gs_location()
    place.write("a", DATA)
    assert (place.retries, place.get("a") == DATA) == (1, True)


@pytest.mark.parametrize(
    ("message", "expected"), [("Quota exceeded", errno.EDQUOT), ("No access", errno.EACCES)]
)
def test_a_gs_upload_that_is_given_up_is_cancelled(gs_proxy, message, expected):
    gs_proxy.faults.append(Fault(third_gs_part, 403, gs_error(403, message)))
    # Google answers a cancellation so. The emulator has no such call.
    gs_proxy.faults.append(Fault(lambda request: request.method == "DELETE", 499))
    with pytest.raises(OSError, match=message) as raised:
        gs_location().write("a", DATA)
    assert (raised.value.errno, gs_proxy.requests[-1].method) == (expected, "DELETE")
