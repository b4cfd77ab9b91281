"""What the stores across a network share: transactions by compare-and-set, and grouped reads."""

PATIENCE_S = 5.0  # to wait for a connection or a record, and on Redis for an answer
RECHECK_S = 30.0  # between checks that what answers on a connection will still do
