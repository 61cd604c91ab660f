"""The registry service."""

import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from grpc import ServicerContext

from retrace.errors import LimitError, describe
from retrace.registry import adaptations
from retrace.registry.store import Store
from retrace.registry.versions import Registry, Score, Version
from retrace_rpc import wire
from retrace_rpc.channels import chunks
from retrace_rpc.clients.registry import receive_bundle
from retrace_rpc.server import serving
from retrace_rpc.settings import Settings
from retrace_rpc.v1 import evaluation_pb2, recipe_pb2, registry_pb2_grpc
from retrace_rpc.v1 import registry_pb2 as pb


class RegistryService(registry_pb2_grpc.RegistryServiceServicer):
    def __init__(self, store: Store) -> None:
        self._store, self._registry = store, Registry(store)

    def Upload(
        self, requests: Iterator[pb.UploadRequest], context: ServicerContext
    ) -> pb.UploadResponse:
        first = next(requests, pb.UploadRequest())
        try:
            with tempfile.TemporaryDirectory() as scratch:
                stream = (request.chunk for request in itertools.chain([first], requests))
                bundle = receive_bundle(stream, Path(scratch, "bundle"))
                version = self._registry.add(
                    bundle, wire.unpack(first.origin.recipe), first.origin.parent
                )
        except OSError as error:
            raise LimitError(f"the registry cannot hold the upload: {describe(error)}") from None
        return pb.UploadResponse(version=self._pack(version))

    def Download(
        self, request: pb.DownloadRequest, context: ServicerContext
    ) -> Iterator[pb.DownloadResponse]:
        for name, data in self._registry.files(self._registry.get(request.model)):
            for chunk in chunks(data):
                yield pb.DownloadResponse(chunk=pb.FileChunk(name=name, data=chunk))

    def GetVersion(
        self, request: pb.GetVersionRequest, context: ServicerContext
    ) -> pb.GetVersionResponse:
        return pb.GetVersionResponse(version=self._pack(self._registry.get(request.model)))

    def ListVersions(
        self, request: pb.ListVersionsRequest, context: ServicerContext
    ) -> Iterator[pb.ListVersionsResponse]:
        if request.adaptations:
            packed = map(_dated, adaptations.versions(self._store))
        else:
            packed = map(partial(self._pack, tags=self._registry.tags()), self._registry.versions())
        return (pb.ListVersionsResponse(version=version) for version in packed)

    def RecordScore(
        self, request: pb.RecordScoreRequest, context: ServicerContext
    ) -> pb.RecordScoreResponse:
        version = self._registry.record_score(request.model, Score(**wire.unpack(request.score)))
        return pb.RecordScoreResponse(version=self._pack(version))

    def SetTag(self, request: pb.SetTagRequest, context: ServicerContext) -> pb.SetTagResponse:
        return pb.SetTagResponse(
            version=self._pack(self._registry.set_tag(request.tag, request.model))
        )

    def RollBack(
        self, request: pb.RollBackRequest, context: ServicerContext
    ) -> pb.RollBackResponse:
        return pb.RollBackResponse(version=self._pack(self._registry.roll_back(request.tag)))

    def _pack(self, version: Version, tags: dict[str, str] | None = None) -> pb.Version:
        score, tags = self._registry.score(version), self._registry.tags() if tags is None else tags
        return _dated(
            version,
            origin=pb.Origin(
                recipe=wire.pack(recipe_pb2.Recipe, version.recipe), parent=version.parent
            ),
            score=wire.pack(evaluation_pb2.Score, score.model_dump()) if score else None,
            tags=[tag for tag, target in tags.items() if target == version.id],
        )


def _dated(version: Version, **fields: Any) -> pb.Version:
    packed = pb.Version(id=version.id, **fields)
    packed.create_time.FromNanoseconds(int(version.created_s * 1e9))
    return packed


def serve(settings: Settings) -> None:
    service = RegistryService(Store(settings.store_url))
    register = partial(registry_pb2_grpc.add_RegistryServiceServicer_to_server, service)
    with serving(
        settings, settings.listen_port("registry"), "retrace.v1.RegistryService", register
    ) as stop:
        stop.wait()
