"""Building classifiers, and loading them from names, files and modules."""
