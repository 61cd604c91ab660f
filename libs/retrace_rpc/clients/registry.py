"""Models to and from the registry."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from retrace.errors import LimitError, RetraceError
from retrace.files import PathLike, atomic_path, checked_name, refuse_full_folder
from retrace.navigation.bundle import Bundle
from retrace.navigation.model import Model
from retrace_rpc import wire
from retrace_rpc.channels import CALL_S, TRANSFER_S, chunks, open_channel
from retrace_rpc.settings import Settings
from retrace_rpc.status import translated
from retrace_rpc.v1 import evaluation_pb2, recipe_pb2, registry_pb2_grpc
from retrace_rpc.v1 import registry_pb2 as pb

MAX_BUNDLE_BYTES, MAX_BUNDLE_FILES = 2**29, 32


class RegistryClient:
    """A `model` is a version's id or a tag."""

    def __init__(self, settings: Settings) -> None:
        self._cache = settings.home / "models"
        channel = open_channel(settings, settings.address("registry"))
        self._stub = registry_pb2_grpc.RegistryServiceStub(channel)

    @translated("registry")
    def push(
        self, folder: PathLike, recipe: dict[str, Any] | None = None, parent: str = ""
    ) -> pb.Version:
        origin = pb.Origin(recipe=wire.pack(recipe_pb2.Recipe, recipe or {}), parent=parent)
        requests = [
            pb.UploadRequest(origin=origin, chunk=pb.FileChunk(name=name, data=chunk))
            for name, data in Bundle(folder).files().items()
            for chunk in chunks(data)
        ]
        return self._stub.Upload(iter(requests), timeout=TRANSFER_S).version

    @translated("registry")
    def pull(self, model: str, folder: Path) -> Path:
        refuse_full_folder(folder)
        version = self.get(model)
        with atomic_path(folder) as scratch:
            responses = self._stub.Download(
                pb.DownloadRequest(model=version.id), timeout=TRANSFER_S
            )
            if receive_bundle((response.chunk for response in responses), scratch).id != version.id:
                raise RetraceError(f"version {version.id} is damaged in the store; restore it")
        return folder

    def cached(self, model: str) -> Path:
        """A local folder for the model. A version that is here already needs no registry."""
        if not (self._cache / checked_name(model, "model")).exists():
            model = self.get(model).id
        folder = self._cache / model
        try:
            return folder if folder.exists() else self.pull(model, folder)
        except RetraceError:
            if folder.exists():  # Another process was first.
                return folder
            raise

    @translated("registry")
    def get(self, model: str) -> pb.Version:
        return self._stub.GetVersion(pb.GetVersionRequest(model=model), timeout=CALL_S).version

    @translated("registry")
    def versions(self, *, adaptations: bool = False) -> list[pb.Version]:
        request = pb.ListVersionsRequest(adaptations=adaptations)
        return [r.version for r in self._stub.ListVersions(request, timeout=TRANSFER_S)]

    @translated("registry")
    def record_score(self, model: str, summary: dict[str, Any]) -> pb.Version:
        request = pb.RecordScoreRequest(model=model, score=wire.pack(evaluation_pb2.Score, summary))
        return self._stub.RecordScore(request, timeout=CALL_S).version

    @translated("registry")
    def tag(self, tag: str, model: str) -> pb.Version:
        return self._stub.SetTag(pb.SetTagRequest(tag=tag, model=model), timeout=CALL_S).version

    @translated("registry")
    def roll_back(self, tag: str) -> pb.Version:
        return self._stub.RollBack(pb.RollBackRequest(tag=tag), timeout=CALL_S).version


def robot_model(settings: Settings, model: str) -> Model:
    """The one named in the registry; with no name, this machine's own, with no registry."""
    return Model.shared(RegistryClient(settings).cached(model) if model else settings.model)


def receive_bundle(stream: Iterable[pb.FileChunk], folder: Path) -> Bundle:
    """Write chunks into a new folder, and check every file against the manifest."""
    folder.mkdir()
    size, names = 0, set()
    for chunk in stream:
        size += len(data := chunk.data)
        names.add(checked_name(chunk.name, "file"))
        if size > MAX_BUNDLE_BYTES or len(names) > MAX_BUNDLE_FILES:
            raise LimitError(
                f"a bundle has at most {MAX_BUNDLE_FILES} files and {MAX_BUNDLE_BYTES >> 20} MB"
            )
        with (folder / chunk.name).open("ab") as file:
            file.write(data)
    try:
        bundle = Bundle(folder)
        bundle.files()
    except RetraceError as error:  # Without our scratch folder, which means nothing to the sender.
        raise RetraceError(f"incomplete bundle: {str(error).replace(f'{folder}/', '')}") from None
    return bundle
