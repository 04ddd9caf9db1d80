"""Layer rewrites: cheaper, equivalent forms of a model's operators."""
