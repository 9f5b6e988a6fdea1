"""The feature matrix: every dispatch with every expert kernel and quantisation."""
