"""Ready-made ``authenticate`` functions."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from .. import options
from ..protocol.limits import MAX_ID

Authenticate = Callable[[Any], str | int | None]

#: Stands for the client id, which is not yet read when ``authenticate`` runs. Compared by identity.
CLIENT_ID = type("ClientId", (str,), {})("the client id")


def anonymous(request: Any) -> str:
    """Let everyone in. The client id is the user, and its only secret."""
    return CLIENT_ID  # type: ignore[no-any-return]


def bearer_tokens(tokens: Mapping[str, str]) -> Authenticate:
    """Accept ``Authorization: Bearer <token>``. ``tokens`` maps each token to its user, and is copied."""
    users = {
        _digest(options.text("a token", token, 4096)): options.text("a token's user", user, MAX_ID)
        for token, user in tokens.items()
    }

    def authenticate(request: Any) -> str | None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        return users.get(_digest(token)) if scheme.lower() == "bearer" and token.strip() else None

    return authenticate


def _digest(token: str) -> bytes:
    """Looking up a hash takes no longer for a guess that is nearly right."""
    return hashlib.sha256(token.strip().encode(errors="replace")).digest()
