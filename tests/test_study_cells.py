import pytest
import trimesh

from drives import room
from retrace.navigation.bundle import SHIPPED
from retrace.sim.sites import Sources
from retrace.studies import cells


@pytest.mark.parametrize(("scene", "edited"), [("a.glb", "a.glb"), ("a.gltf", "*.bin")])
def test_a_scene_that_is_edited_is_driven_again(scene, edited, tmp_path, monkeypatch):
    def drives():
        sources = Sources(scene=tmp_path / scene)
        cells.driven([SHIPPED], sources, {"routes": 1}, tmp_path / "study", 1, progress=False)
        return len(jobs)

    jobs = []
    monkeypatch.setattr(cells, "_drive", lambda _, job: jobs.append(job))
    trimesh.Scene(room()).export(tmp_path / scene)
    assert (drives(), drives()) == (1, 1)
    with next(tmp_path.glob(edited)).open("ab") as file:
        file.write(bytes(4))
    assert (drives(), drives()) == (2, 2)
