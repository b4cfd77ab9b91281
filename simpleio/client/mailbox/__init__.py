"""The rules of the client's mailbox, with no lock, clock or I/O: the time is always an argument.

Start at `protocol.ClientProtocol`, which joins `outbound`, `inbound` and `peers` in requests, at the times
that `timetable` gives. docs/architecture-client.rst has the data model and the state tables.
"""
