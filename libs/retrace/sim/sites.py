"""Where to drive, when not in generated worlds: a user's scenes, floor by floor, and episodes."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from operator import eq
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from retrace.errors import NotFoundError, RetraceError
from retrace.files import Record
from retrace.sim.pointnav import SCENE_ROOT, Episode, read_pointnav

EPISODES_PER_SCENE = 1000
SUFFIXES = (".glb", ".gltf")
Simulator = Literal["builtin", "habitat"]
Up = Literal["auto", "y", "z"]
Scale = Annotated[float, Field(ge=1e-6, le=1e6)]
Storey = Annotated[int, Field(ge=0, le=1000)]


class Site(Record):
    """One floor of one scene. What is left unsaid is found from the geometry when it is opened."""

    path: str
    simulator: Simulator = "builtin"
    up: Up = "auto"
    scale: Scale = 1.0
    floor: Storey = 0  # Counted from the lowest.
    floor_m: float | None = None  # Its height, to within a step or two. This wins over `floor`.
    episodes: tuple[Episode, ...] = ()

    @property
    def name(self) -> str:
        return Path(self.path).name + (f" floor {self.floor}" if self.floor else "")

    def but(self, **changes: Any) -> "Site":
        return self.model_copy(update=changes)

    def with_episodes(self, first: int, count: int) -> "Site":
        """With only these of its episodes, which wrap round. A site with none stays as it is."""
        if not (known := self.episodes):
            return self
        return self.but(episodes=tuple(known[(first + n) % len(known)] for n in range(count)))

    def episode(self, index: int) -> Episode | None:
        """What `Teacher.drive` takes. The index wraps round."""
        return self.episodes[index % len(self.episodes)] if self.episodes else None


class Sources(Record):
    simulator: Simulator = Field(default="builtin", description="builtin or habitat")
    scene: tuple[str, ...] = Field(
        default=(), description="a .glb or .gltf, or a folder of them, in place of generated worlds"
    )
    pointnav: str = Field(
        default="", description="PointNav episodes (.json.gz), in place of random routes"
    )
    up: Up = Field(default="auto", description="the scenes' upward axis: auto, y or z")
    scale: Scale = Field(
        default=1.0, description="metres in one unit of the scenes, as 0.001 for mm"
    )
    floor: Storey | None = Field(default=None, description="only this floor, from 0 for the lowest")

    @field_validator("scene", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        paths = value if isinstance(value, list | tuple) else [value]
        return [os.fspath(path) if isinstance(path, os.PathLike) else path for path in paths]

    def sites(
        self, limit_per_scene: int = EPISODES_PER_SCENE, *, remote: bool = False
    ) -> list[Site]:
        """Empty only where generated worlds are meant.

        With `remote`, scenes are names in the workers' folder, and are not looked for here.
        """
        if self.pointnav:
            if not (sites := list(self._sites_of_episodes(limit_per_scene, remote))):
                raise RetraceError(
                    f"{self.pointnav} has no episodes; keep its content/ folder beside it"
                    if self.floor is None
                    else f"{self.pointnav} has no episodes on floor {self.floor}; drop --floor"
                )
            return sites
        if not self.scene:
            if self.simulator == "habitat":
                raise RetraceError("Habitat has no worlds of its own; give --scene FILE or FOLDER")
            if (self.up, self.scale, self.floor) != ("auto", 1, None):
                raise RetraceError("--up, --scale and --floor describe a scene; give --scene too")
            return []
        if remote:
            return [self._site(name, floor=self.floor or 0) for name in self.scene]
        from retrace.sim.orientation import survey  # It needs scipy, which is slow to import.

        return [site for file in self._files() for site in survey(self._site(file), self.floor)]

    def _site(self, path: Path | str, **values: Any) -> Site:
        return Site(
            path=str(path), simulator=self.simulator, up=self.up, scale=self.scale, **values
        )

    def _files(self) -> Iterator[Path]:
        for path in map(Path, self.scene):
            files = [path] if os.path.isfile(path) else _scenes_under(path)
            if not files:
                raise NotFoundError(f"no scene is at {path}; give a .glb, a .gltf or their folder")
            yield from files

    def _sites_of_episodes(self, limit: int, remote: bool) -> Iterator[Site]:
        files = defaultdict(list)
        for file in () if remote else self._files():
            files[file.name].append(file)
        for scene_id, floors in read_pointnav(Path(self.pointnav), limit):
            path = scene_id if remote else self._find(scene_id, files)
            for floor, (floor_m, episodes) in enumerate(floors.items()):
                if episodes and self.floor in (None, floor):
                    yield self._site(path, floor=floor, floor_m=floor_m, episodes=episodes)

    def _find(self, scene_id: str, files: Mapping[str, Sequence[Path]]) -> Path:
        """Of the files with its name, the one whose folders agree best with the id."""
        wanted = Path(scene_id)
        found = files.get(wanted.name, ())
        if not self.scene:
            roots = Path(SCENE_ROOT), Path(), Path(self.pointnav).parent
            found = [root / wanted for root in roots if os.path.isfile(root / wanted)]
        if not found:
            raise NotFoundError(
                f"the episodes {self.pointnav} need the scene {scene_id}; "
                "give --scene with the folder that holds it"
            )
        return max(found, key=lambda file: sum(map(eq, file.parts[::-1], wanted.parts[::-1])))


def _scenes_under(folder: Path) -> list[Path]:
    """Habitat's data sets are often linked into place, and keep label meshes beside the scenes."""
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        files += [Path(parent, name) for name in names if ".semantic." not in name]
    return sorted(file for file in files if file.suffix.lower() in SUFFIXES)
