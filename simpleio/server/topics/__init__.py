"""Topics: logs that anybody may read from a position, and that remember nothing of their readers.

Start with `topic`, which has the rules. `feeds` shares each read among a process's subscribers.
"""
