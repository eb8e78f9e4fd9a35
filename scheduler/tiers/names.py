"""The names under which a sequence's pages, windows and states are stored."""

import hashlib
import re
from array import array

from logits.tokens import Tokens
from runtime.batch import PAGE_SIZE

NAME = re.compile(r"[0-9a-f]{40}(-window|-state\d+)?")


class Names:
    """Each page's digest covers the one before it. The first covers the model and the tenant."""

    def __init__(self, fingerprint: bytes, tenant: str, tokens: Tokens) -> None:
        self._tokens = tokens
        self._digests = [_digest(fingerprint + ascii(tenant).encode())]

    def page(self, index: int) -> str:
        """The page must be full."""
        for own in range(len(self._digests) - 1, index + 1):
            tokens = self._tokens.between(own * PAGE_SIZE, (own + 1) * PAGE_SIZE)
            self._digests.append(_digest(self._digests[-1].encode() + array("q", tokens).tobytes()))
        return self._digests[index + 1]

    def window(self, index: int) -> str:
        return window_name(self.page(index))

    def state(self, position: int, replayed: int) -> str:
        """Of a state that can resume where a page ends, by replaying that many tokens."""
        return f"{self.page(position // PAGE_SIZE - 1)}-state{replayed}"

    def forget_reply(self) -> None:
        """Written tokens may have been rolled back."""
        del self._digests[1 + len(self._tokens.prompt) // PAGE_SIZE :]


def window_name(page_name: str) -> str:
    return f"{page_name}-window"


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=20).hexdigest()
