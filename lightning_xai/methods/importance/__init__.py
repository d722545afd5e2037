"""Self-explaining patch-importance networks: IA, then EA or PA."""

from lightning_xai.methods.importance.ea import EA
from lightning_xai.methods.importance.ia import IA
from lightning_xai.methods.importance.pa import PA
from lightning_xai.methods.importance.parts import ComponentNet, ContextNet, ImportanceNet

__all__ = ["EA", "IA", "PA", "ComponentNet", "ContextNet", "ImportanceNet"]
