"""Other libraries' internals. Only this folder touches them, and tests fail when they change."""
