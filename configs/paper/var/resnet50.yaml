# Overlay for VAR's tables: ResNet-50, and the paper's methods for it.
evaluation:
  classifier: resnet50.tv_in1k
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
