"""Turns users' values into JSON, and back into the types that handlers ask for."""
