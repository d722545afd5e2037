"""Cues that are put on the images of another dataset."""
