"""Our own back end: a mesh drawn headless with moderngl on EGL, by the GPU or by llvmpipe."""

import functools
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import cv2
import moderngl
import numpy as np

from retrace.errors import RetraceError, describe
from retrace.geometry import Array
from retrace.sim.culling import Culler
from retrace.sim.floor import FloorMap, map_floor
from retrace.sim.mesh import Mesh, area_vectors_m2
from retrace.sim.scene import Camera, Lighting, Scene, View
from retrace.sim.things import Shape, Thing

NEAR_M, FAR_M = 0.05, 200.0

# All that can be is worked out for each vertex, as llvmpipe spends most of its time on pixels.
VERTEX_SHADER = """#version 330
uniform mat4 clip_from_world;
uniform vec4 placement, waves[2];  // A placement is x, y, and the cosine and sine of a yaw.
uniform vec3 eye, gain, toward_sun;
uniform float ambient;
in vec3 position; in vec2 uv; in vec3 colour; in float layer; in vec3 normal;
out vec4 texel_and_phase; out vec3 tint; flat out vec2 page_and_light;
void main() {
    mat2 turn = mat2(placement.zw, -placement.w, placement.z);
    vec4 point = vec4(turn * position.xy + placement.xy, position.z, 1);
    gl_Position = clip_from_world * point;
    vec3 facing = vec3(turn * normal.xy, normal.z);
    facing *= sign(dot(facing, eye - point.xyz));  // A surface may be seen from either side.
    page_and_light = vec2(layer, ambient + (1 - ambient) * (0.65 + 0.6 * dot(facing, toward_sun)));
    texel_and_phase = vec4(uv, vec2(dot(waves[0], point), dot(waves[1], point)) / 6.2832);
    tint = colour * gain;
}"""
FRAGMENT_SHADER = """#version 330
uniform sampler2DArray textures;
uniform float pool_depth, pool_sharpness;
in vec4 texel_and_phase; in vec3 tint; flat in vec2 page_and_light;
out vec4 rgba;
void main() {
    vec2 wave = abs(fract(texel_and_phase.zw) * 4 - 2) - 1;
    wave *= 1.5 - 0.5 * wave * wave;
    float pool = 1 + pool_depth * clamp(pool_sharpness * (wave.x + wave.y), -1, 1);
    vec3 paint = texture(textures, vec3(texel_and_phase.xy, page_and_light.x)).rgb;
    rgba = vec4(paint * tint * (page_and_light.y * pool), 1);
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
def _is_software() -> bool:
    return "llvmpipe" in gl_context().info["GL_RENDERER"]


@functools.cache
def _program() -> moderngl.Program:
    """One a process: compiling costs more than a hundred frames."""
    return gl_context().program(vertex_shader=VERTEX_SHADER, fragment_shader=FRAGMENT_SHADER)


@functools.cache
def _target(width_px: int, height_px: int) -> moderngl.Framebuffer:
    context, size = gl_context(), (width_px, height_px)
    return context.framebuffer(context.renderbuffer(size), context.depth_renderbuffer(size))


@functools.cache
def _pixel_buffer() -> moderngl.Buffer:
    return gl_context().buffer(reserve=1, dynamic=True)


class _Upload:
    """A mesh and its textures, on the GPU."""

    def __init__(self, mesh: Mesh, textures: Array) -> None:
        # Flat shading reads a triangle's last vertex, so each gets its own, to carry its normal.
        shared = len(mesh.vertices)
        rows = np.zeros((shared + len(mesh.triangles), 12), np.float32)
        rows[:shared, :9], rows[shared:, :9] = mesh.vertices, mesh.vertices[mesh.triangles[:, 2]]
        normals = area_vectors_m2(mesh.corners())
        rows[shared:, 9:] = normals / np.maximum(np.linalg.norm(normals, axis=1), 1e-20)[:, None]
        self._triangles = mesh.triangles.astype(np.uint32, order="C")
        self._triangles[:, 2] = np.arange(shared, len(rows))

        context = gl_context()
        self._vertices = context.buffer(rows)
        self._indices = context.buffer(self._triangles, dynamic=True)
        layout = self._vertices, "3f 2f 3f 1f 3f", "position", "uv", "colour", "layer", "normal"
        self._vertex_array = context.vertex_array(_program(), [layout], self._indices)
        layers, side = textures.shape[:2]
        self._textures = context.texture_array(
            (side, side, layers), 3, np.ascontiguousarray(textures)
        )
        self._textures.build_mipmaps()
        self._textures.filter = (moderngl.LINEAR_MIPMAP_NEAREST, moderngl.LINEAR)

    def choose(self, triangles: Array) -> None:
        """From now on, draw only these, in this order."""
        self._vertex_array.vertices = 3 * len(triangles)
        if len(triangles):
            self._indices.orphan(12 * len(triangles))  # A GPU may still be reading the last ones.
            self._indices.write(self._triangles.take(triangles, axis=0))

    def draw(self, x_m: float = 0.0, y_m: float = 0.0, yaw_rad: float = 0.0) -> None:
        set_uniforms(_program(), placement=(x_m, y_m, math.cos(yaw_rad), math.sin(yaw_rad)))
        self._textures.use()
        self._vertex_array.render()

    def release(self) -> None:
        for part in (self._vertex_array, self._textures, self._vertices, self._indices):
            part.release()


def set_uniforms(program: moderngl.Program, **values: object) -> None:
    for name, value in values.items():
        program[name].write(np.asarray(value, np.float32).tobytes())  # type: ignore[union-attr]


class MeshScene(Scene):
    """A `Scene` of one mesh with its floor at z = 0. Textures are (layers, side, side, 3)."""

    def __init__(
        self, mesh: Mesh, textures: Array, *, closed: bool = False, origin_m: Array | None = None
    ) -> None:
        self._origin = np.zeros(3) if origin_m is None else np.append(origin_m, 0)  # The mesh's.
        self._closed = closed  # Made of closed solids: no back face can be seen, so none is drawn.
        self._corners = mesh.corners()
        self._culler = Culler(mesh, closed=closed)
        self._upload = _Upload(self._culler.mesh, textures)
        self._shapes: dict[Shape, _Upload] = {}
        self._floor_maps: dict[float, FloorMap] = {}

    def floor_map(self, robot_height_m: float) -> FloorMap:
        if robot_height_m not in self._floor_maps:
            floor = map_floor(self._corners, robot_height_m)
            origin_m = floor.origin_m + self._origin[:2]
            self._floor_maps[robot_height_m] = replace(floor, origin_m=origin_m)
        return self._floor_maps[robot_height_m]

    def render_batch(self, views: Sequence[View], *, depth: bool = False) -> list[list[Array]]:
        """Pictures gather in one pixel buffer, so a GPU is waited for once, when that is read."""
        if not views:
            return []
        sizes = [(1 + depth, view.camera.height_px, view.camera.width_px, 4) for view in views]
        starts = [0, *accumulate(map(math.prod, sizes))]
        pixels = _pixel_buffer()
        if pixels.size < starts[-1]:
            pixels.orphan(starts[-1])
        for view, start, end in zip(views, starts, starts[1:], strict=False):
            target = self._draw(*view)
            target.read_into(pixels, components=4, write_offset=start)
            if depth:
                middle = (start + end) // 2
                target.read_into(
                    pixels, components=1, attachment=-1, dtype="f4", write_offset=middle
                )
        read = pixels.read(starts[-1])
        return [
            _decoded(*np.ndarray(size, np.uint8, read, start))
            for size, start in zip(sizes, starts, strict=False)
        ]

    def close(self) -> None:
        for upload in (self._upload, *self._shapes.values()):
            upload.release()

    def _draw(
        self, world_from_base: Array, camera: Camera, lighting: Lighting, things: Sequence[Thing]
    ) -> moderngl.Framebuffer:
        world_from_base = world_from_base - self._origin
        clip_from_world = projection(world_from_base, camera)
        eye_m = np.array([*world_from_base[:2], camera.height_m])
        set_uniforms(
            _program(),
            clip_from_world=clip_from_world.T,
            eye=eye_m,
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
            self._shapes[shape].draw(*thing.pose - self._origin)
        # Reading depth part of the way through would stall a GPU.
        look = functools.partial(_depth_so_far_m, target) if _is_software() else None
        for triangles in self._culler.visible(clip_from_world, eye_m, camera.focal_px, look):
            self._upload.choose(triangles)
            self._upload.draw()
        return target


def _decoded(rgba: Array, depth_bytes: Array | None = None) -> list[Array]:
    rgb = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
    if depth_bytes is None:
        return [rgb]
    z = depth_bytes.view(np.float32)[..., 0]
    return [rgb, (z < 1) * _depth_m(z)]


def _depth_so_far_m(target: moderngl.Framebuffer) -> Array:
    z = np.frombuffer(target.read(components=1, attachment=-1, dtype="f4"), np.float32)
    return _depth_m(z.reshape(target.size[::-1]))


def _depth_m(z: Array) -> Array:
    return NEAR_M * FAR_M / (FAR_M - z * (FAR_M - NEAR_M))


def projection(world_from_base: Array, camera: Camera) -> Array:
    """Clip y points down, so that OpenGL's bottom-up rows come out top-down."""
    x_m, y_m, yaw = world_from_base
    right, down, forward = camera.axes(yaw)
    focal = 2 * camera.focal_px / camera.width_px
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
