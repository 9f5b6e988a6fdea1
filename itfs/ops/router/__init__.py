"""itfs.Router: each token's experts and their weights, from its logits."""
