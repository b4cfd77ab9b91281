"""Subscriptions to topics: a pure core, and the part of the runtime that drives it."""
