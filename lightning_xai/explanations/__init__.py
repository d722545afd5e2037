"""Explaining a user's images: the work behind ``lx.explain`` and the ``explain`` command."""
