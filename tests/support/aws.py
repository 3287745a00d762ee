"""A proxy that refuses what AWS refuses and the test server would let through."""

import base64
import hashlib
import io
from urllib.parse import parse_qs, urlsplit
from xml.sax.saxutils import escape

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from support.web import Proxy, reply


class Aws(Proxy):
    """Its attributes are the settings of the bucket, and the state of the account."""

    def __init__(self, port):
        super().__init__(port)
        self.object_lock = self.public = self.requester_pays = False
        self.expired_tokens = set()
        self.page_size = None  # AWS may end a page before it is full.
        self.error = None  # A status, a code and a message, with which to answer everything.

    def respond(self, request):
        body = request.rfile.read(int(request.headers["Content-Length"] or 0))
        if refusal := self.error or self.refusal(request, body):
            status, code, message = refusal
            xml = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
            return reply(request, status, xml.encode())
        if self.page_size and "list-type" in request.path and "max-keys" not in request.path:
            request.path += f"&max-keys={self.page_size}"
        if request.command in ("GET", "HEAD"):
            sign_as_the_owner(request)
        connection, request.rfile = request.rfile, io.BytesIO(body)
        try:
            return super().respond(request)
        finally:
            request.rfile = connection

    def refusal(self, request, body):
        headers = request.headers
        if headers["X-Amz-Security-Token"] in self.expired_tokens:
            return 400, "ExpiredToken", "The provided token has expired."
        if not headers["Authorization"] and not (self.public and request.command != "PUT"):
            return 403, "AccessDenied", "Access Denied"
        if self.requester_pays and headers["x-amz-request-payer"] != "requester":
            return 403, "AccessDenied", "Access Denied"
        digest = base64.b64encode(hashlib.md5(body).digest()).decode()
        if headers["Content-MD5"] not in (None, digest):
            return 400, "BadDigest", "The Content-MD5 did not match what we received."
        has_checksum = headers["Content-MD5"] or headers["x-amz-sdk-checksum-algorithm"]
        if self.object_lock and request.command == "PUT" and not has_checksum:
            return 400, "InvalidRequest", "Content-MD5 is required with Object Lock parameters"
        return None

    def listings(self):
        """Gives the prefix of each listing, and whether it stopped at the next slash."""
        queries = [parse_qs(urlsplit(path).query) for _, path, _ in self.requests]
        return [(q["prefix"][0], "delimiter" in q) for q in queries if "list-type" in q]


def sign_as_the_owner(request):
    """The test server knows one key and no tokens, and has no public buckets."""
    signed = AWSRequest(request.command, f"http://{request.headers['Host']}{request.path}")
    S3SigV4Auth(Credentials("dummy", "dummy-secret"), "s3", "us-east-1").add_auth(signed)
    for name in list(request.headers):
        if name.lower().startswith(("x-amz-", "authorization")):
            del request.headers[name]
    for name, value in signed.headers.items():
        request.headers[name] = value
