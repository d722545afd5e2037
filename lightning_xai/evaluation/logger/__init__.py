"""``ExplanationLogger``, and how it reads a LightningModule and a loader that are not ours."""
