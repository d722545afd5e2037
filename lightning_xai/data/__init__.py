"""Datasets as LightningDataModules."""
