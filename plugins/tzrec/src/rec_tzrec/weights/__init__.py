"""TorchEasyRec's trained weights, as an export of rec."""
