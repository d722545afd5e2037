"""Choosing a method for a user's own model and images, within a time budget."""
