"""URLs whose password and query are sent, and never shown or stored."""

import re
import string
from urllib.parse import quote, urlsplit

from jaxdata._core.fingerprint import digest


class Url(str):
    """A URL as it may be shown, which is all that messages, JSON and cache keys get of it.

    Attributes:
        full: The URL to send.
        copy: A local copy to read instead, for an object whose store gives it no version.
    """

    full: str
    copy: str | None = None

    @classmethod
    def of(cls, text: str) -> "Url":
        """Hide the secrets of a URL. Those that differ only in their query stay distinct."""
        if isinstance(text, Url):
            return text
        shown, full = text, text
        if is_http(text):
            full = quote(text, safe=string.punctuation)
            shown, _, query = text.partition("?")
            if query:
                shown += f"#{digest(query)[:8]}"
        # A name without a password, as in Azure's container@account, is part of the address.
        user = "[^/]*" if is_http(text) else "[^/]*:[^/]*"
        url = cls(re.sub(f"://{user}@", "://", shown, count=1))
        url.full = full
        return url

    def below(self, *parts: str) -> "Url":
        """The URL of something in this folder, with the same password."""
        return Url.of("/".join((self.full.rstrip("/"), *parts)))

    def redact(self, message: str) -> str:
        """A driver's message without this URL's secrets."""
        sent = urlsplit(self.full)
        for secret in filter(None, (self.full, sent.query, sent.password)):
            message = message.replace(secret, self if secret == self.full else "...")
        return re.sub(r"\?[^\s'\"]+", "?...", message)  # a redirect may be signed too


def is_http(path: str) -> bool:
    """Whether a path is on a web server, which has queries and no listings."""
    return path.startswith(("http://", "https://"))
