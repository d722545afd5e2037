"""Explanation methods that need no training."""
