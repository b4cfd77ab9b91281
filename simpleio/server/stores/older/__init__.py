"""Reads the records that earlier releases wrote."""
