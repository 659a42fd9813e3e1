"""The controlled task family: episodes that vary only α, the share of queries that select their own rule."""
