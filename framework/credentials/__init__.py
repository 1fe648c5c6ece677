"""Recognises secrets by their names, and keeps them out of messages and shared files."""
