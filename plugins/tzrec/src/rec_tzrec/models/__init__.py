"""Components that behave as TorchEasyRec's do, where that differs from rec's own."""
