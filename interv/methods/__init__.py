"""The published methods of implicit in-context learning, one a file. docs/methods.md says where each departs."""
