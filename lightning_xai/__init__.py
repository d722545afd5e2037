"""Train, run and score explanations of image classifiers."""

__version__ = "0.1.0"
