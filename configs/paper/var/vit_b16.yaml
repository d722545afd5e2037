# Overlay for VAR's tables: ViT-B/16, and the paper's methods for it.
evaluation:
  classifier: google/vit-base-patch16-224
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
