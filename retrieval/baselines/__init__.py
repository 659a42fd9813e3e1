"""The retrievers that CoRA is compared with."""
