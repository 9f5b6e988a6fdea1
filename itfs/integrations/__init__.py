"""The operations as other frameworks call them."""
