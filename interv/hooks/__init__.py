"""Sites, token selectors, model layouts, `record` and `intervene`: the only code that touches a model's modules."""
