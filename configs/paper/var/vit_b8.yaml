# Overlay for VAR's tables: ViT-B/8, and the paper's methods for it.
evaluation:
  classifier: vit_base_patch8_224.augreg_in21k_ft_in1k
  explainers:
    - biattn
    - var,rescale=false:biattn
    - tattn
    - var,rescale=false:tattn
    - inflow
    - var,rescale=false:inflow
    - tlrp
    - var,rescale=false:tlrp
    - gradrollout
    - var,rescale=false:gradrollout
    - attngrad
    - var,rescale=false:attngrad
    - attngradcam
    - var,rescale=false:attngradcam
