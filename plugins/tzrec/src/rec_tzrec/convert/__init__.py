"""From a TorchEasyRec config to a job."""
