# Oxford-IIIT Pets with its trimaps, downloaded into --data.root if it is not there.
data:
  class_path: Pets
  prior_init_args: keep
