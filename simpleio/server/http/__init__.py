"""HTTP: the two drivers, which carry out the steps of a request, and what they share."""
