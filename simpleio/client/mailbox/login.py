"""Notices when the credentials come to name another user, as when a token or a cookie is replaced.

The server keeps each user's record of what has run apart. So a message that was sent as one user must not be
sent again as another, and one that was received as one user cannot be answered as another.

Invariant: an outbox learns of a new user no sooner than of the messages that failed with the change.
Otherwise its next run would send those as the new user's.
"""

from .answers import Journal


class LoginWatch:
    def __init__(self, journal: Journal | None) -> None:
        self._journal = journal
        self._token = None if journal is None else journal.login  # the server's name for the session's user
        self.changes = 0  # so far
        self.has_strays = False  # what was sent as an earlier user is yet to be given up

    def note(self, token: str) -> bool:
        """This token came with the session that we now use. Returns whether the user has changed."""
        is_change = self._token not in (None, token)
        if is_change:
            self.changes += 1
            self.has_strays = True
        self._token = token
        self._keep()
        return is_change

    def strays_given_up(self) -> None:
        self.has_strays = False
        self._keep()

    def _keep(self) -> None:
        if self._journal is not None and not self.has_strays:
            self._journal.login = self._token
