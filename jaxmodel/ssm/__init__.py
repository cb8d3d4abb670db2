"""State-space layers: the Mamba and delta rule mixers, and the functions that they are made of."""

from jaxmodel.ssm.conv import causal_conv
from jaxmodel.ssm.delta.api import gated_delta_rule
from jaxmodel.ssm.delta.module import GatedDelta
from jaxmodel.ssm.gated_norm import gated_rms_norm
from jaxmodel.ssm.mamba1.api import selective_scan
from jaxmodel.ssm.mamba1.module import Mamba1
from jaxmodel.ssm.mamba2.api import ssd, ssd_step
from jaxmodel.ssm.mamba2.module import Mamba2

__all__ = [
    "GatedDelta",
    "Mamba1",
    "Mamba2",
    "causal_conv",
    "gated_delta_rule",
    "gated_rms_norm",
    "selective_scan",
    "ssd",
    "ssd_step",
]
