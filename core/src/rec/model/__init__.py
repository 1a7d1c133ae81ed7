"""What a model is made of: tables, feature groups, layers, losses and optimizers."""
