"""Making sense of a user's scene: its size, which way is up, and where its floors are."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from retrace.errors import RetraceError
from retrace.geometry import Array
from retrace.sim.floor import Storeys, find_storeys
from retrace.sim.gltf import load_gltf
from retrace.sim.mesh import POSITION, Mesh
from retrace.sim.sites import Site

WORLD_FROM_FILE = {"y": np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]]), "z": np.eye(3)}
CLEARLY = 1.5  # How much more like a building one way up must be than the other.
MIN_SIDE_M, MAX_HEIGHT_M, ROOM_HEIGHT_M = 1.5, 20.0, 3.0
UNITS_M = np.array([0.001, 0.01, 0.0254, 0.1, 10, 100, 1000])
FAR_M = 500.0  # From the origin. Further out, float32 is too coarse to draw with.
NAVMESH_RISE_M = 0.5  # Episodes stand on a navmesh, which floats a little over the floor.


def survey(site: Site, floor: int | None) -> list[Site]:
    """The scene's floors, or the chosen one, with nothing left unsaid."""
    with blamed_on(site):
        up, storeys = _way_up(_load(site, textured=False)[0], site)
        floors = range(len(storeys.heights_m)) if floor is None else [floor]
        return [site.but(up=up, floor=n, floor_m=_height_m(storeys, n)) for n in floors]


def load_site(site: Site) -> tuple[Mesh, Array, Array]:
    """The mesh with the site's floor at z = 0, its textures, and its origin in the plane."""
    with blamed_on(site):
        mesh, textures = _load(site, textured=True)
        up, floor_m = _locate(mesh, site)
        mesh, origin_m = _upright(mesh, up)
        return mesh.moved(0, 0, -floor_m), textures, origin_m


def locate(site: Site) -> tuple[str, float]:
    """Which way is up, and the height of the site's floor."""
    with blamed_on(site):
        return _locate(_load(site, textured=False)[0], site)


@contextmanager
def blamed_on(site: Site) -> Iterator[None]:
    try:
        yield
    except RetraceError as error:
        raise type(error)(f"cannot use the scene {site.path}: {error}") from None


def _locate(mesh: Mesh, site: Site) -> tuple[str, float]:
    up, storeys = _way_up(mesh, site)
    if (about_m := site.floor_m) is None:
        return up, _height_m(storeys, site.floor)
    near_m = [h_m for h_m in storeys.heights_m if abs(h_m - about_m) <= NAVMESH_RISE_M]
    return up, near_m[0] if near_m else about_m  # Episodes may know a floor too small to find.


def _load(site: Site, *, textured: bool) -> tuple[Mesh, Array]:
    mesh, textures = load_gltf(Path(site.path), textured=textured)
    mesh.vertices[:, POSITION] *= site.scale
    centres_m = mesh.corners().mean(1)
    sides_m = np.ptp(mesh.vertices[:, POSITION], axis=0)
    # The middle half of the triangles, which leaves out a sky box.
    bulk_m = np.ptp(np.percentile(centres_m, (25, 75), axis=0), axis=0)
    if sides_m.max() < MIN_SIDE_M or bulk_m.min() > MAX_HEIGHT_M:
        heights_m = UNITS_M * max(sides_m.min(), 1e-9) / site.scale
        scale = UNITS_M[np.abs(np.log(heights_m / ROOM_HEIGHT_M)).argmin()]
        raise RetraceError(
            f"it measures {' x '.join(f'{side_m:.4g}' for side_m in sides_m)} m, unlike any "
            f"building; give the metres in one of its units, perhaps --scale {scale:g}"
        )
    return mesh, textures


def _upright(mesh: Mesh, up: str) -> tuple[Mesh, Array]:
    positions_m = mesh.vertices[:, POSITION] @ WORLD_FROM_FILE[up].T
    centre_m = np.median(positions_m[:, :2], axis=0).round()
    origin_m = centre_m if np.abs(centre_m).max() > FAR_M else np.zeros(2)
    vertices = mesh.vertices.astype(np.float32)
    vertices[:, POSITION] = positions_m - (*origin_m, 0)
    return Mesh(vertices, mesh.triangles), origin_m


def _way_up(mesh: Mesh, site: Site) -> tuple[str, Storeys]:
    """glTF has Y up, and Habitat's scenes Z. Laid on its side, a building is tall and narrow."""
    ways = ("y", "z") if site.up == "auto" else (site.up,)
    found = {up: find_storeys(_upright(mesh, up)[0].corners()) for up in ways}
    up = ways[0]
    if site.up == "auto":
        y, z = (found[way].squatness for way in ways)
        if site.episodes:  # They come with Habitat's rule.
            up = "y" if y > max(1, CLEARLY * z) else "z"
        elif z > 1 and y < CLEARLY * z:
            up = "z"
            if z < CLEARLY * y:
                raise RetraceError("either Y or Z could be up; give --up y or --up z")
    if not found[up].heights_m and site.floor_m is None:
        raise RetraceError(
            "no floor: it has no level surface of 2 square metres that the rest stands on; "
            "check --up and --scale"
        )
    return up, found[up]


def _height_m(storeys: Storeys, floor: int) -> float:
    if floor >= len(storeys.heights_m):
        known = ", ".join(
            f"{n} (at {height_m:g} m)" for n, height_m in enumerate(storeys.heights_m)
        )
        raise RetraceError(f"it has no floor {floor}; give --floor {known}")
    return storeys.heights_m[floor]
