"""What any log of messages needs: entries, ids, expiry, limits and outcomes. It knows nothing of clients.

Pure: nothing here locks, reads a clock or does I/O.
"""
