"""Lighter meshes for drawing. Software OpenGL spends its time per triangle, and most are far smaller than a pixel."""

import copy

import mujoco
import numpy as np


def coarsened(model: mujoco.MjModel, cell: float) -> mujoco.MjModel:
    """A copy of `model`, for drawing only, in which the mesh vertices in each cube of side `cell` have become one."""
    model = copy.copy(model)
    for mesh in range(model.nmesh):
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        first, count = model.mesh_faceadr[mesh], model.mesh_facenum[mesh]
        cells = np.floor((vertices - vertices.min(axis=0)) / cell).astype(np.int64)
        group = np.unique(np.ravel_multi_index(cells.T, cells.max(axis=0) + 1), return_inverse=True)[1]
        centres = np.stack([np.bincount(group, axis) for axis in vertices.T], axis=1) / np.bincount(group)[:, None]
        vertices[:] = centres[group]

        corners = group[model.mesh_face[first : first + count]]
        kept = first + np.flatnonzero((corners != np.roll(corners, 1, axis=1)).all(axis=1))
        for table in (model.mesh_face, model.mesh_facenormal, model.mesh_facetexcoord):
            table[first : first + len(kept)] = table[kept]
        model.mesh_facenum[mesh] = len(kept)
    return model
