"""Reads the files that users give to the commands."""
