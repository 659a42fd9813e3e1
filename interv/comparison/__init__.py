"""The published methods beside our own edits, on one episode."""
