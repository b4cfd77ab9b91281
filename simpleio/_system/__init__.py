"""What every part needs from the operating system: threads, forks, per-process state and SQLite files."""
