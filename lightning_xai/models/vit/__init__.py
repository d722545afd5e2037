"""The insides of a vision transformer, behind one adapter."""
