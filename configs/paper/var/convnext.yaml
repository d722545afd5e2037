# Overlay for VAR's tables: ConvNeXt-B, and the paper's methods for it.
evaluation:
  classifier: convnext_base.fb_in1k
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
