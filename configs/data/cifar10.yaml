# CIFAR-10, downloaded into --data.root if it is not there.
data:
  class_path: CIFAR10
  prior_init_args: keep
