"""Building and loading classifiers: the only code that knows their internals."""
