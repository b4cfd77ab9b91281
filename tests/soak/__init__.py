"""Clients and workers under every kind of fault. ``python -m soak``, in ``tests/``, runs it."""
