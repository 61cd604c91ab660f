"""A glTF file's arrays and pictures, however they are packed. Decoders are imported on need."""

import base64
import importlib
import io
import json
import struct
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image

from retrace.errors import RetraceError, describe
from retrace.geometry import Array

MAX_FILE_BYTES = 2 * 2**30  # And of any array in it, unpacked.
MAX_TEXTURE_PX = 2**27
DRACO, MESHOPT = (
    "KHR_draco_mesh_compression",
    ("EXT_meshopt_compression", "KHR_meshopt_compression"),
)
TEXTURE_FORMATS = ("KHR_texture_basisu", "GOOGLE_texture_basis", "EXT_texture_webp")
DECODED = {DRACO, *MESHOPT, *TEXTURE_FORMATS, "KHR_mesh_quantization", "KHR_texture_transform"}
COSMETIC = ("KHR_materials_", "KHR_lights_")  # We draw base colours, in our own light.
INSTANCING = "EXT_mesh_gpu_instancing"  # Optional by the standard, but objects would be missing.
BASIS_MAGIC = (b"\xabKTX 20", b"sB")
DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4}
Json = dict[str, Any]


class GltfFile:
    def __init__(self, path: Path) -> None:
        self._folder, text, self._binary = path.parent, _read(path), b""
        if path.suffix.lower() == ".glb":
            end = 20 + struct.unpack_from("<I", text, 12)[0]
            text, self._binary = text[20:end], text[end + 8 :]
        self.json: Json = json.loads(text)
        self._buffers: dict[int, bytes] = {}
        self._views: dict[int, bytes] = {}
        needed = {*self.json.get("extensionsRequired", ())}
        needed |= {INSTANCING}.intersection(self.json.get("extensionsUsed", ()))
        if unknown := sorted(name for name in needed - DECODED if not name.startswith(COSMETIC)):
            raise RetraceError(f"it uses {', '.join(unknown)}; export it without that")

    def arrays(self, primitive: Json, names: tuple[str, ...]) -> dict[str, Array]:
        """Those of the named attributes that it has, as floats, and its "indices" if any."""
        wanted = {name: at for name, at in primitive["attributes"].items() if name in names}
        arrays = {}
        if draco := primitive.get("extensions", {}).get(DRACO):
            shape = _decoder("DracoPy", DRACO).decode(self._view(draco["bufferView"]))
            by_id = {each["unique_id"]: each["data"] for each in shape.attributes}
            arrays = {name: by_id[at] for name, at in draco["attributes"].items() if name in wanted}
            arrays["indices"] = np.asarray(shape.faces)
        elif "indices" in primitive:
            arrays["indices"] = self._array(self.json["accessors"][primitive["indices"]])
        for name, at in wanted.items():
            accessor = self.json["accessors"][at]
            values = arrays[name] if name in arrays else self._array(accessor)
            if accessor.get("normalized") and values.dtype.kind != "f":
                values = np.maximum(values / np.iinfo(DTYPES[accessor["componentType"]]).max, -1)
            arrays[name] = values.astype(np.float32)
        return arrays

    def image_of(self, texture_index: int) -> int:
        texture = self.json["textures"][texture_index]
        extensions = texture.get("extensions", {})
        for choice in (*(extensions.get(name, {}) for name in TEXTURE_FORMATS), texture):
            if "source" in choice:
                return int(choice["source"])
        raise RetraceError(
            f"texture {texture_index} has no image{''.join(f' but in {e}' for e in extensions)}; "
            "export it with PNG or JPEG textures"
        )

    def picture(self, index: int) -> Image.Image:
        image = self.json["images"][index]
        data = (
            self._view(image["bufferView"]) if "bufferView" in image else self._fetch(image["uri"])
        )
        try:
            if not data.startswith(BASIS_MAGIC):
                return _small_enough(Image.open(io.BytesIO(data))).convert("RGB")
            texture = _small_enough(_decoder("opengl_basisu", "Basis textures").open(data))
            rgba = texture.transcode("rgba8").data.reshape(texture.height, texture.width, 4)
            return Image.fromarray(rgba[:: -1 if texture.y_flipped else 1, :, :3])
        except RetraceError:
            raise
        except Exception as error:  # Each decoder has its own kinds.
            raise RetraceError(
                f"image {image.get('name', index)} ({image.get('mimeType', 'of no stated type')}) "
                f"cannot be decoded ({describe(error)}); export it with PNG or JPEG textures"
            ) from None

    def _array(self, accessor: Json) -> Array:
        dtype = np.dtype(DTYPES[accessor["componentType"]])
        shape = accessor["count"], WIDTHS[accessor["type"]]
        _check_size(shape[0] * shape[1] * dtype.itemsize)
        values = np.zeros(shape, dtype)
        if "bufferView" in accessor:
            values[:] = self._rows(accessor, shape, dtype)
        if sparse := accessor.get("sparse"):
            index_type = np.dtype(DTYPES[sparse["indices"]["componentType"]])
            changed = self._rows(sparse["indices"], (sparse["count"], 1), index_type)[:, 0]
            values[changed] = self._rows(sparse["values"], (sparse["count"], shape[1]), dtype)
        return values

    def _rows(self, place: Json, shape: tuple[int, int], dtype: np.dtype[Any]) -> Array:
        view = place["bufferView"]
        stride = self.json["bufferViews"][view].get("byteStride") or shape[1] * dtype.itemsize
        offset = place.get("byteOffset", 0)
        return np.ndarray(shape, dtype, self._view(view), offset, (stride, dtype.itemsize))

    def _view(self, index: int) -> bytes:
        if index not in self._views:
            view = self.json["bufferViews"][index]
            extensions = view.get("extensions", {})
            if name := next((name for name in MESHOPT if name in extensions), None):
                packed = extensions[name]
                _check_size(packed["count"] * packed["byteStride"])
                self._views[index] = (
                    _decoder("meshopt", name)
                    .decode_gltf_buffer(
                        self._slice(packed),
                        packed["count"],
                        packed["byteStride"],
                        packed["mode"],
                        packed.get("filter", "NONE"),
                    )
                    .tobytes()
                )
            else:
                self._views[index] = self._slice(view)
        return self._views[index]

    def _slice(self, view: Json) -> bytes:
        if (index := view["buffer"]) not in self._buffers:
            uri = self.json["buffers"][index].get("uri")
            self._buffers[index] = self._fetch(uri) if uri else self._binary
        start = view.get("byteOffset", 0)
        if (
            len(data := self._buffers[index][start : start + view["byteLength"]])
            < view["byteLength"]
        ):
            raise ValueError("it ends early")
        return data

    def _fetch(self, uri: str) -> bytes:
        if uri.startswith("data:"):
            return base64.b64decode(uri.partition(",")[2])
        if not (path := self._folder / unquote(uri)).is_file():
            raise RetraceError(f"it needs the file {uri}; put that beside it")
        return _read(path)


def _read(path: Path) -> bytes:
    _check_size(path.stat().st_size)
    return path.read_bytes()


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise RetraceError(f"it is over the limit of {MAX_FILE_BYTES >> 30} GB; simplify it")


def _small_enough(picture: Any) -> Any:
    if picture.width * picture.height > MAX_TEXTURE_PX:
        raise RetraceError(f"a texture has over {MAX_TEXTURE_PX:,} pixels; shrink it")
    return picture


def _decoder(module: str, feature: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        python = ", which needs Python 3.11 or later" * (module == "meshopt")
        raise RetraceError(
            f"it uses {feature}; export it without that, or `pip install {module}`{python}"
        ) from None
