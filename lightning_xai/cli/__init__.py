"""The ``lightning_xai`` command."""
