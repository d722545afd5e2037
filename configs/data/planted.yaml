# The built-in data, with a logo somewhere on most images of its first class. The options of the
# images are the source's, as in --data.source.batch_size.
data:
  class_path: Planted
  init_args:
    source:
      class_path: Synthetic
      init_args:
        batch_size: 32
    marks:
      - {look: logo, classes: [0], share: 0.9, size: 0.25}
