"""Making a mesh, and asking it for its sizes."""

import collections
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh

from jaxmodel.config.mesh import MESH_AXES, MeshConfig
from jaxmodel.sharding.adopted import mesh_axes
from jaxmodel.support.errors import InputError, notice


def make_mesh(
    *,
    dp: int = 1,
    fsdp: int = 1,
    cp: int = 1,
    ep: int = 1,
    tp: int = 1,
    devices: Sequence[jax.Device] | None = None,
) -> Mesh:
    """A mesh with the five axes, all of type Auto, over the first devices that it needs.

    Where those lie in several TPU slices or GPU nodes, `dp` and then `fsdp` take the slower
    network between them.
    """
    sizes = MeshConfig(dp=dp, fsdp=fsdp, cp=cp, ep=ep, tp=tp)
    devices = list(jax.devices() if devices is None else devices)
    if sizes.devices > len(devices):
        raise InputError(
            f"the mesh {sizes} needs {sizes.devices} devices, and JAX sees {len(devices)}; "
            f"shrink it or, on a CPU, set JAX_NUM_CPU_DEVICES={sizes.devices}"
        )
    grid = _arrange(sizes, devices[: sizes.devices])
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))


def _arrange(sizes: MeshConfig, devices: Sequence[jax.Device]) -> np.ndarray:
    shape = [getattr(sizes, axis) for axis in MESH_AXES]
    slices = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    if len(slices) == 1:
        # Such as 3 of a host's 4 chips, which JAX cannot lay out.
        if not _form_a_full_grid(devices):
            return np.array(devices).reshape(shape)
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    if len(set(slices.values())) > 1:
        raise InputError(
            f"the mesh {sizes} would take {sorted(slices.values())} devices from its slices; "
            "size it to use whole slices"
        )
    across, left = [], len(slices)
    for size in shape:  # The outer axes communicate least, so they cross slices first.
        across.append(math.gcd(size, left))
        left //= across[-1]
    crossing = [axis for axis, count in zip(MESH_AXES, across, strict=True) if count > 1]
    if busy := [axis for axis in crossing if axis not in ("dp", "fsdp")]:
        notice(
            f"{' and '.join(busy)} of the mesh {sizes} will cross the slower network between "
            f"{len(slices)} slices; make dp x fsdp a multiple of {len(slices)} to avoid it"
        )
    within = [size // count for size, count in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )


def _form_a_full_grid(devices: Sequence[jax.Device]) -> bool:
    """Whether TPU chips leave no gap in their grid. Other devices have no grid."""
    if devices[0].platform != "tpu":
        return True
    places = np.array([[*device.coords, device.core_on_chip] for device in devices])
    return bool(np.prod(np.ptp(places, axis=0) + 1) == len(devices))


def mesh_sizes(mesh: Mesh | None) -> MeshConfig:
    """The size of each axis. An axis that the mesh lacks has size 1."""
    if mesh is None:
        return MeshConfig()
    sizes = {r: math.prod(mesh.shape[name] for name in mesh_axes(mesh, [r])) for r in MESH_AXES}
    return MeshConfig(**sizes)


def target_platform(mesh: Mesh | None) -> str:
    """The platform being compiled for: "cpu", "gpu" or "tpu". A mesh's devices decide."""
    if mesh is None:
        return jax.default_backend()
    if isinstance(mesh, AbstractMesh):
        return mesh.abstract_device.platform if mesh.abstract_device else jax.default_backend()
    return mesh.devices.flat[0].platform


def can_reload_programs(platform: str, devices: int) -> bool:
    """Whether a program for these devices may come from the compilation cache.

    A CPU program that is loaded from disk (jaxlib 0.10.2) no longer orders the collectives inside
    a loop against those outside it. Its devices can then wait in different ones for ever.
    """
    return platform != "cpu" or devices == 1
