"""A diagnosis as words, JSON and a page."""
