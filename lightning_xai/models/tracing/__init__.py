"""Watching a forward pass, to find feature maps and their places on the image."""
