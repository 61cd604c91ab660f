"""Our own back end: a mesh drawn headless with moderngl on EGL, by the GPU or by llvmpipe."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace

import cv2
import moderngl
import numpy as np

from retrace.errors import RetraceError, describe
from retrace.geometry import Array
from retrace.sim.floor import FloorMap, map_floor
from retrace.sim.mesh import Mesh
from retrace.sim.scene import Camera, Lighting
from retrace.sim.things import Shape, Thing

NEAR_M, FAR_M = 0.05, 200.0
TILE_M = 2.5  # Triangles are grouped in tiles, which are culled and drawn nearest first.

VERTEX_SHADER = """#version 330
uniform mat4 clip_from_world;
uniform vec3 pose;
in vec3 position; in vec2 uv; in vec3 colour; in float layer;
out vec3 point; out vec2 texel; out vec3 tint; flat out float page;
void main() {
    mat2 turn = mat2(cos(pose.z), sin(pose.z), -sin(pose.z), cos(pose.z));
    point = vec3(turn * position.xy + pose.xy, position.z);
    gl_Position = clip_from_world * vec4(point, 1);
    texel = uv; tint = colour; page = layer;
}"""
FRAGMENT_SHADER = """#version 330
uniform sampler2DArray textures;
uniform vec3 gain, toward_sun;
uniform vec4 waves[2];
uniform float ambient, pool_depth, pool_sharpness;
in vec3 point; in vec2 texel; in vec3 tint; flat in float page;
out vec4 rgba;
void main() {
    // Normals come from the surface itself, so meshes need none and may face either way.
    vec3 normal = normalize(cross(dFdy(point), dFdx(point)));
    float light = ambient + (1 - ambient) * (0.65 + 0.6 * dot(normal, toward_sun));
    vec2 phase = vec2(dot(waves[0], vec4(point, 1)), dot(waves[1], vec4(point, 1)));
    vec2 wave = abs(fract(phase / 6.2832) * 4 - 2) - 1;
    wave *= 1.5 - 0.5 * wave * wave;
    light *= 1 + pool_depth * clamp(pool_sharpness * (wave.x + wave.y), -1, 1);
    rgba = vec4(texture(textures, vec3(texel, page)).rgb * tint * gain * light, 1);
}"""


@functools.cache
def gl_context() -> moderngl.Context:
    os.environ.setdefault("LP_NUM_THREADS", "0")  # Our frames are too small for llvmpipe's threads.
    try:
        context = moderngl.create_context(require=330, standalone=True, backend="egl")  # type: ignore[arg-type]
    except Exception as error:  # moderngl raises a bare Exception.
        raise RetraceError(
            f"cannot start EGL for rendering ({describe(error)}); on Debian or Ubuntu run "
            "`sudo apt-get install libegl1 libgl1 libegl-mesa0 libgl1-mesa-dri`, and in a GPU "
            "container set NVIDIA_DRIVER_CAPABILITIES=all"
        ) from None
    context.front_face = "cw"  # Our clip y points down, which mirrors the winding.
    return context


@functools.cache
def _program() -> moderngl.Program:
    """One a process: compiling costs more than a hundred frames."""
    return gl_context().program(vertex_shader=VERTEX_SHADER, fragment_shader=FRAGMENT_SHADER)


@functools.cache
def _target(width_px: int, height_px: int) -> moderngl.Framebuffer:
    context, size = gl_context(), (width_px, height_px)
    return context.framebuffer(context.renderbuffer(size), context.depth_renderbuffer(size))


class _Upload:
    """A mesh and its textures, on the GPU."""

    def __init__(self, mesh: Mesh, textures: Array) -> None:
        context = gl_context()
        vertices = context.buffer(mesh.vertices.tobytes())
        indices = context.buffer(mesh.triangles.astype(np.uint32).tobytes())
        layout = (vertices, "3f 2f 3f 1f", "position", "uv", "colour", "layer")
        self._vertex_array = context.vertex_array(_program(), [layout], indices)
        self._buffers = vertices, indices
        layers, side = textures.shape[:2]
        self._textures = context.texture_array((side, side, layers), 3, textures.tobytes())
        self._textures.build_mipmaps()
        self._textures.filter = (moderngl.LINEAR_MIPMAP_NEAREST, moderngl.LINEAR)

    def draw(self, pose: Array, spans: Sequence[Sequence[int]]) -> None:
        """Each span is a first triangle and an end."""
        set_uniforms(_program(), pose=pose)
        self._textures.use()
        for first, end in spans:
            self._vertex_array.render(vertices=3 * (end - first), first=3 * first)

    def release(self) -> None:
        for part in (self._vertex_array, self._textures, *self._buffers):
            part.release()


def set_uniforms(program: moderngl.Program, **values: object) -> None:
    for name, value in values.items():
        program[name].write(np.asarray(value, np.float32).tobytes())  # type: ignore[union-attr]


class MeshScene:
    """A `Scene` of one mesh with its floor at z = 0. Textures are (layers, side, side, 3)."""

    def __init__(
        self, mesh: Mesh, textures: Array, *, closed: bool = False, origin_m: Array | None = None
    ) -> None:
        self._origin = np.zeros(3) if origin_m is None else np.append(origin_m, 0)  # The mesh's.
        self._closed = closed  # Made of closed solids: no back face can be seen, so none is drawn.
        self._corners = mesh.corners()
        tiles = np.floor(self._corners[:, :, :2].mean(1) / TILE_M)
        # Floors and ceilings span many tiles, and would keep whichever held them from being culled.
        tiles[np.ptp(self._corners[:, :, :2], axis=1).max(1) > 2 * TILE_M] = 1e6
        order = np.lexsort(tiles.T)
        changes = np.flatnonzero(np.diff(tiles[order], axis=0).any(1)) + 1
        self._tile_starts = np.concatenate([[0], changes, [len(order)]])
        low = np.minimum.reduceat(self._corners[order].min(1), self._tile_starts[:-1])
        high = np.maximum.reduceat(self._corners[order].max(1), self._tile_starts[:-1])
        self._tile_centres, self._tile_reach = (low + high) / 2, (high - low) / 2

        self._upload = _Upload(Mesh(mesh.vertices, mesh.triangles[order]), textures)
        self._shapes: dict[Shape, _Upload] = {}
        self._floor_maps: dict[float, FloorMap] = {}

    def floor_map(self, robot_height_m: float) -> FloorMap:
        if robot_height_m not in self._floor_maps:
            floor = map_floor(self._corners, robot_height_m)
            origin_m = floor.origin_m + self._origin[:2]
            self._floor_maps[robot_height_m] = replace(floor, origin_m=origin_m)
        return self._floor_maps[robot_height_m]

    def render(
        self,
        world_from_base: Array,
        camera: Camera,
        lighting: Lighting,
        things: Sequence[Thing] = (),
    ) -> Array:
        world_from_base = world_from_base - self._origin
        clip_from_world = projection(world_from_base, camera)
        set_uniforms(
            _program(),
            clip_from_world=clip_from_world.T,
            gain=lighting.gain_rgb,
            toward_sun=lighting.toward_sun,
            waves=lighting.pool_waves,
            ambient=lighting.ambient,
            pool_depth=lighting.pool_depth,
            pool_sharpness=lighting.pool_sharpness,
        )
        target = _target(camera.width_px, camera.height_px)
        target.use()
        target.clear(*np.multiply(lighting.sky_rgb, lighting.gain_rgb))
        target.ctx.enable_only(moderngl.DEPTH_TEST | (moderngl.CULL_FACE if self._closed else 0))
        for thing in things:
            if (shape := thing.shape) not in self._shapes:
                self._shapes[shape] = _Upload(shape.mesh, shape.textures)
            self._shapes[shape].draw(thing.pose - self._origin, [(0, len(shape.mesh.triangles))])
        tiles = self._visible_tiles(clip_from_world, world_from_base)
        self._upload.draw(
            np.zeros(3), self._tile_starts[np.column_stack([tiles, tiles + 1])].tolist()
        )
        rgba = np.frombuffer(target.read(components=4), np.uint8)
        return cv2.cvtColor(rgba.reshape(camera.height_px, -1, 4), cv2.COLOR_RGBA2RGB)

    def render_with_depth(
        self,
        world_from_base: Array,
        camera: Camera,
        lighting: Lighting,
        things: Sequence[Thing] = (),
    ) -> tuple[Array, Array]:
        rgb = self.render(world_from_base, camera, lighting, things)
        raw = _target(camera.width_px, camera.height_px).read(
            components=1, attachment=-1, dtype="f4"
        )
        z = np.frombuffer(raw, np.float32).reshape(rgb.shape[:2])
        return rgb, (z < 1) * (NEAR_M * FAR_M / (FAR_M - z * (FAR_M - NEAR_M)))

    def close(self) -> None:
        for upload in (self._upload, *self._shapes.values()):
            upload.release()

    def _visible_tiles(self, clip_from_world: Array, world_from_base: Array) -> Array:
        sides = clip_from_world[3] + np.array([[1], [-1]]) * clip_from_world[0]
        farthest_in = self._tile_centres @ sides[:, :3].T + self._tile_reach @ np.abs(
            sides[:, :3].T
        )
        tiles = np.flatnonzero((farthest_in + sides[:, 3] > 0).all(1))
        offsets_m = np.abs(self._tile_centres[tiles, :2] - world_from_base[:2])
        return tiles[np.argsort((offsets_m + self._tile_reach[tiles, :2]).sum(1))]


def projection(world_from_base: Array, camera: Camera) -> Array:
    """Clip y points down, so that OpenGL's bottom-up rows come out top-down."""
    x_m, y_m, yaw = world_from_base
    right, down, forward = camera.axes(yaw)
    focal = 1 / np.tan(np.radians(camera.hfov_deg) / 2)
    rows = np.array(
        [
            focal * right,
            focal * camera.width_px / camera.height_px * down,
            (FAR_M + NEAR_M) / (FAR_M - NEAR_M) * forward,
            forward,
        ]
    )
    shift = -rows @ (x_m, y_m, camera.height_m)
    shift[2] -= 2 * FAR_M * NEAR_M / (FAR_M - NEAR_M)
    return np.column_stack([rows, shift])
