# ImageNet-1k with its boxes. Fetch it by hand, and give its folder with --data.root.
data:
  class_path: ImageNet
  prior_init_args: keep
