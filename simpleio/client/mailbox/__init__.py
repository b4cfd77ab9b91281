"""The client's rules, with no lock, clock or I/O: the time is always an argument.

Start at `protocol.ClientProtocol`, which owns everything else here, and at the table in `phases`.
"""
