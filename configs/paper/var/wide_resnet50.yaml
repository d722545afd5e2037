# Overlay for VAR's tables: Wide ResNet-50-2, and the paper's methods for it.
evaluation:
  classifier: wide_resnet50_2.tv_in1k
  explainers:
    - gradcam
    - var,rescale=false:gradcam
    - gbp,absolute=false
    - var,rescale=false:gbp,absolute=false
    - guidedgradcam,absolute=false
    - var,rescale=false:guidedgradcam,absolute=false
    - ixg
    - var,rescale=false:ixg
    - ig,steps=128,quadrature=even
    - var,rescale=false:ig,steps=128,quadrature=even
    - lrp
    - var,rescale=false:lrp
