"""Subscriptions to topics: a pure core, and its driver."""
