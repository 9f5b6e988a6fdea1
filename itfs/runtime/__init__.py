"""Finds, loads and calls the libraries, and says which of them a device needs."""
