"""What frameworks need to call the operations: torch.compile, autograd and transformers."""
