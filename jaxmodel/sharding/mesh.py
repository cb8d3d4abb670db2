"""Making a mesh, and asking it for its sizes."""

from collections.abc import Sequence

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from jaxmodel.config.mesh import MESH_AXES, MeshConfig
from jaxmodel.errors import InputError


def make_mesh(
    *,
    dp: int = 1,
    fsdp: int = 1,
    cp: int = 1,
    ep: int = 1,
    tp: int = 1,
    devices: Sequence[jax.Device] | None = None,
) -> Mesh:
    """A mesh with the five axes, all of type Auto, over the first devices that it needs."""
    sizes = MeshConfig(dp=dp, fsdp=fsdp, cp=cp, ep=ep, tp=tp)
    devices = list(jax.devices() if devices is None else devices)
    if sizes.devices > len(devices):
        raise InputError(
            f"the mesh {sizes} needs {sizes.devices} devices, and JAX sees {len(devices)}; "
            f"shrink it or, on a CPU, set JAX_NUM_CPU_DEVICES={sizes.devices}"
        )
    grid = mesh_utils.create_device_mesh(
        (dp, fsdp, cp, ep, tp), devices[: sizes.devices], allow_split_physical_axes=True
    )
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))


def mesh_sizes(mesh: Mesh | None) -> MeshConfig:
    """The size of each axis. An axis that the mesh lacks has size 1."""
    try:
        return MeshConfig.from_dict(mesh.shape if mesh else {})
    except InputError as error:
        raise InputError(f"the mesh's axes must be among {MESH_AXES}: {error}") from None


def target_platform(mesh: Mesh | None) -> str:
    """The platform being compiled for: "cpu", "gpu" or "tpu". A mesh's devices decide."""
    return mesh.devices.flat[0].platform if mesh else jax.default_backend()
