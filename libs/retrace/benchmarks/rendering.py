"""Our renderer, against plain drawing of the same pictures with moderngl."""

import time
from collections.abc import Callable
from contextlib import closing

import moderngl
import numpy as np
from threadpoolctl import threadpool_limits

from retrace.errors import RetraceError
from retrace.evaluation.scenarios import Scenario
from retrace.evaluation.suite import ROBOT_HEIGHT_M
from retrace.geometry import Array
from retrace.sim.body import Body
from retrace.sim.catalogue import SceneId, open_scene, scene_name
from retrace.sim.orientation import load_site
from retrace.sim.planner import Planner
from retrace.sim.renderer import gl_context, projection, set_uniforms
from retrace.sim.scene import Camera, Lighting, Scene
from retrace.sim.teacher import Teacher
from retrace.sim.worlds.building import generate_world

PASSES, POSES = 3, 60

VERTEX_SHADER = """#version 330
uniform mat4 clip_from_world;
in vec3 position; in vec2 uv; in vec3 colour; in float layer;
out vec3 point; out vec2 texel; out vec3 tint; flat out float page;
void main() {
    gl_Position = clip_from_world * vec4(position, 1);
    point = position; texel = uv; tint = colour; page = layer;
}"""
FRAGMENT_SHADER = """#version 330
uniform sampler2DArray textures;
uniform vec3 gain, toward_sun;
uniform vec4 waves[2];
uniform float ambient, pool_depth, pool_sharpness;
in vec3 point; in vec2 texel; in vec3 tint; flat in float page;
out vec4 rgba;
void main() {
    vec3 normal = normalize(cross(dFdy(point), dFdx(point)));
    float light = ambient + (1 - ambient) * (0.65 + 0.6 * dot(normal, toward_sun));
    vec2 phase = vec2(dot(waves[0], vec4(point, 1)), dot(waves[1], vec4(point, 1)));
    vec2 wave = abs(fract(phase / 6.2832) * 4 - 2) - 1;
    wave *= 1.5 - 0.5 * wave * wave;
    light *= 1 + pool_depth * clamp(pool_sharpness * (wave.x + wave.y), -1, 1);
    rgba = vec4(texture(textures, vec3(texel, page)).rgb * tint * gain * light, 1);
}"""


class PlainDrawing:
    """The whole mesh in one call a frame, with trilinear mipmaps, in the renderer's context."""

    def __init__(self, scene: SceneId, camera: Camera, lighting: Lighting) -> None:
        mesh, textures, origin_m = (
            (*generate_world(scene), np.zeros(2)) if isinstance(scene, int) else load_site(scene)
        )
        self._origin, self._camera, context = np.append(origin_m, 0), camera, gl_context()
        self._sky_rgb = np.multiply(lighting.sky_rgb, lighting.gain_rgb)
        self._program = context.program(VERTEX_SHADER, FRAGMENT_SHADER)
        set_uniforms(
            self._program,
            gain=lighting.gain_rgb,
            toward_sun=lighting.toward_sun,
            waves=lighting.pool_waves,
            ambient=lighting.ambient,
            pool_depth=lighting.pool_depth,
            pool_sharpness=lighting.pool_sharpness,
        )
        vertices = context.buffer(mesh.vertices.tobytes())
        indices = context.buffer(mesh.triangles.astype(np.uint32).tobytes())
        layout = (vertices, "3f 2f 3f 1f", "position", "uv", "colour", "layer")
        self._vertex_array = context.vertex_array(self._program, [layout], indices)
        layers, side = textures.shape[:2]
        self._textures = context.texture_array((side, side, layers), 3, textures.tobytes())
        self._textures.build_mipmaps()
        size_px = camera.width_px, camera.height_px
        colour, depth = context.renderbuffer(size_px), context.depth_renderbuffer(size_px)
        self._target = context.framebuffer(colour, depth)
        self._parts = vertices, indices, colour, depth

    def render(self, world_from_base: Array) -> Array:
        clip_from_world = projection(world_from_base - self._origin, self._camera)
        set_uniforms(self._program, clip_from_world=clip_from_world.T)
        self._target.use()
        self._target.clear(*self._sky_rgb)
        self._target.ctx.enable_only(moderngl.DEPTH_TEST)
        self._textures.use()
        self._vertex_array.render()
        rgb = np.frombuffer(self._target.read(components=3), np.uint8)
        return rgb.reshape(self._camera.height_px, -1, 3)

    def close(self) -> None:
        for part in (self._vertex_array, self._program, self._textures, self._target, *self._parts):
            part.release()


def frames_per_s(scene: SceneId, seed: int, size_px: tuple[int, int]) -> tuple[float, float]:
    """Ours and plain drawing's on one core, at a width and a height, along one route.

    Each is the median of passes that alternate, so that a busy machine slows both alike.
    """
    rng, camera = np.random.default_rng(seed), Camera(width_px=size_px[0], height_px=size_px[1])
    lighting = Lighting.random(rng)
    with (
        closing(open_scene(scene)) as ours,
        closing(PlainDrawing(scene, camera, lighting)) as plain,
    ):
        if (poses := _route(ours, rng)) is None:
            raise RetraceError(f"{scene_name(scene)} has no route; choose another --seed")
        ways = (lambda pose: ours.render(pose, camera, lighting), plain.render)
        with threadpool_limits(1):
            rates = [[_rate_per_s(way, poses) for way in ways] for _ in range(1 + PASSES)]
    ours_per_s, plain_per_s = np.median(rates[1:], axis=0)  # The first pass compiles shaders.
    return float(ours_per_s), float(plain_per_s)


def _route(scene: Scene, rng: np.random.Generator) -> Array | None:
    floor = scene.floor_map(ROBOT_HEIGHT_M)
    poses = Teacher().drive(Planner(floor, Scenario.clearance_m), Body(floor, 0.18), rng)
    return None if poses is None else poses[np.linspace(0, len(poses) - 1, POSES).astype(int)]


def _rate_per_s(render: Callable[[Array], Array], poses: Array) -> float:
    began_s = time.perf_counter()
    for pose in poses:
        render(pose)
    return len(poses) / (time.perf_counter() - began_s)
