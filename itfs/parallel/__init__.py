"""Expert parallelism on torch.distributed, and the feature matrix that checks it."""
