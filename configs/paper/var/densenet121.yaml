# Overlay for VAR's tables: DenseNet-121, and the paper's methods for it.
evaluation:
  classifier: densenet121.tv_in1k
  explainers:
    - gradcam
    - var:gradcam
    - gbp
    - var:gbp
    - guidedgradcam
    - var:guidedgradcam
    - ixg
    - var:ixg
    - ig,steps=128,quadrature=even
    - var:ig,steps=128,quadrature=even
    - lrp
    - var:lrp
