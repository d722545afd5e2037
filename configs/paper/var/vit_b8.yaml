# Overlay for VAR's tables: ViT-B/8, and the paper's methods for it.
evaluation:
  classifier: vit_base_patch8_224.augreg_in21k_ft_in1k
  explainers:
    - biattn
    - var:biattn
    - tattn
    - var:tattn
    - inflow
    - var:inflow
    - tlrp
    - var:tlrp
    - gradrollout
    - var:gradrollout
    - attngrad
    - var:attngrad
    - attngradcam
    - var:attngradcam
