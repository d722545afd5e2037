# Your own images. Give --data.root a folder of class folders, or a CSV of paths and labels.
data:
  class_path: Folder
  prior_init_args: keep
