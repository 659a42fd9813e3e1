"""Edits as small `nn.Module`s, and their file format."""
