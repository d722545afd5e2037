# Imagenette, downloaded into --data.root if it is not there.
data:
  class_path: Imagenette
  prior_init_args: keep
