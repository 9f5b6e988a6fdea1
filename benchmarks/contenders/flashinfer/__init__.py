"""FlashInfer 0.7.8's two MoE layers for Hopper."""
