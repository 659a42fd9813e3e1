"""Diagnostics, the matched families, their search, and the diagnosis that joins them."""
