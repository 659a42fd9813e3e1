"""How well a model answers with the demonstrations that a retriever picks."""
