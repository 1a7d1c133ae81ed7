"""Models, losses and optimizers for rec."""
