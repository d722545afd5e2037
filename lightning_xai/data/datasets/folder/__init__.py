"""The user's own images: the data module, and the reading of their folders and tables."""
