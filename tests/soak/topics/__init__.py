"""The part of the soak that concerns topics."""
