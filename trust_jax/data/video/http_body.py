"""Reads HTTP responses that have no length. FFmpeg cannot tell a whole one from a broken one."""

import errno
import re
import string
import urllib.request
from http.client import HTTPException, HTTPResponse
from urllib.parse import quote, unquote, urlsplit


def request(url: str, timeout: float) -> HTTPResponse:
    """Answers a Basic or Digest challenge with the user and password in the address."""
    parts = urlsplit(url)
    host = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
    if parts.username is not None:
        passwords.add_password(None, host, unquote(parts.username), unquote(parts.password or ""))
    opener = urllib.request.build_opener(
        urllib.request.HTTPDigestAuthHandler(passwords),
        urllib.request.HTTPBasicAuthHandler(passwords),
    )
    opener.addheaders = [("User-Agent", "trust-jax"), ("Accept", "*/*")]
    path = quote(parts._replace(scheme="", netloc="").geturl(), string.punctuation)
    try:
        return opener.open(host + path, timeout=timeout)
    except HTTPException:
        raise ValueError("its server gave no HTTP response") from None


class HttpBody:
    """A response without a length, as a file. Only its last bytes show how a multipart one ended.

    Attributes:
        size: The bytes so far.
        error: What broke it off. It cannot be raised through FFmpeg, which calls `read`.
    """

    def __init__(self, response: HTTPResponse) -> None:
        self.response = response
        self.error: BaseException | None = None
        self.size = 0
        self._unread = self._tail = self.first_line = b""
        head = b""
        while len(head) < 1024 and b"\n" not in head.lstrip() and (more := self.read(1024)):
            head += more
        self._unread = head + self._unread
        self.first_line = re.split(rb"[\r\n]", head.lstrip())[0]

    @property
    def is_closed(self) -> bool:
        """Whether the boundary that closes a multipart response has come."""
        return self.first_line[:2] == b"--" and self._tail.rstrip().endswith(
            self.first_line + b"--"
        )

    def read(self, size: int) -> bytes:
        try:
            if not (self._unread or self.error):
                self._unread = self._receive()
                self.size += len(self._unread)
                self._tail = (self._tail + self._unread)[-256:]
        except BaseException as error:  # Ctrl-C too.
            if not (self.is_closed and isinstance(error, OSError)):
                self.error = error
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

    def _receive(self) -> bytes:
        """Only a response in chunks marks its end. Any other end is a hang-up."""
        hang_up = OSError(errno.EIO, "the connection was closed")
        try:
            data = self.response.read1(2**16)
        except HTTPException:
            raise hang_up from None
        if not (data or self.response.chunked):
            raise hang_up
        return data
