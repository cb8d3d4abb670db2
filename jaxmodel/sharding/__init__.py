"""The mesh, and the one table from logical axes to mesh axes."""

from jaxmodel.sharding.adopted import adopt_mesh
from jaxmodel.sharding.axes import constrain, partition, sharding
from jaxmodel.sharding.mesh import make_mesh, mesh_sizes, target_platform

__all__ = [
    "adopt_mesh",
    "constrain",
    "make_mesh",
    "mesh_sizes",
    "partition",
    "sharding",
    "target_platform",
]
