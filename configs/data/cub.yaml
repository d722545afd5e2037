# CUB-200-2011 with its segmentations, downloaded into --data.root if it is not there.
data:
  class_path: CUB
  prior_init_args: keep
