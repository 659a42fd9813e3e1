"""Examples, task files, prompts, splits, counterfactuals and metrics. Runs no model."""
