# COCO's val2017 with its outlines, for evaluate; downloaded into --data.root if it is not there.
data:
  class_path: COCO
  prior_init_args: keep
