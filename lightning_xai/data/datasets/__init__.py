"""One data module for each dataset. Import them from ``lightning_xai.data``."""
