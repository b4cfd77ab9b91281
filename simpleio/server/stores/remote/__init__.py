"""What the stores across a network share: transactions by compare-and-set, and grouped reads."""
