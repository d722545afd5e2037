# Stanford Cars with its boxes. Fetch it by hand, and give its folder with --data.root.
data:
  class_path: Cars
  prior_init_args: keep
