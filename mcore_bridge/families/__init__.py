"""Model families: how a `config.json` describes a model, and which tensor is which parameter."""
