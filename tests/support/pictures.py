"""Pictures to send, and a vision projector of random numbers that lets the demo model read them."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from tests.support import models

_SIDE = 32
_PATCH = 8
_WIDTH = 32
_MODEL_WIDTH = 576


def drawing(seed=0, size=(48, 32)):
    """Blocks of colour that no turn or flip leaves the same."""
    blocks = np.random.RandomState(seed).randint(0, 256, (4, 6, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def saved(image, file_format="PNG", orientation=None, **options):
    if orientation:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        options["exif"] = exif.tobytes()
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def b64(data):
    return base64.b64encode(data).decode()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{b64(data)}"


def part(source):
    """Chat's part for a link, a data: URL or a file's bytes."""
    url = data_url(source) if isinstance(source, bytes) else source
    return {"type": "image_url", "image_url": {"url": url}}


def asking(*parts):
    return {"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}


def vision_folder(folder):
    """A folder that holds the demo model and a projector for it."""
    path = Path(folder) / "vision"
    path.mkdir(parents=True)
    (path / "demo.gguf").symlink_to(models.demo_gguf())
    _write_projector(path / "mmproj-demo-f16.gguf")
    return path


def _write_projector(path):
    import gguf

    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("projector")  # by this Ollama tells it from a model
    writer.add_string("clip.projector_type", "gemma3")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    sizes = {
        "image_size": _SIDE,
        "patch_size": _PATCH,
        "embedding_length": _WIDTH,
        "feed_forward_length": _WIDTH,
        "projection_dim": _MODEL_WIDTH,
        "block_count": 1,
        "attention.head_count": 2,
        "projector.scale_factor": 2,
    }
    for name, size in sizes.items():
        writer.add_uint32(f"clip.vision.{name}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)
    random = np.random.RandomState(0)
    for name, shape in _tensor_shapes().items():
        writer.add_tensor(name, random.normal(0, 0.3, shape).astype(np.float32))
    models.finish_gguf(writer)


def _tensor_shapes():
    shapes = {
        "v.patch_embd.weight": (_WIDTH, 3, _PATCH, _PATCH),
        "v.patch_embd.bias": (_WIDTH,),
        "v.position_embd.weight": ((_SIDE // _PATCH) ** 2, _WIDTH),
        "mm.soft_emb_norm.weight": (_WIDTH,),
        "mm.input_projection.weight": (_WIDTH, _MODEL_WIDTH),
    }
    for layer in ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down", "ln1", "ln2"):
        shapes[f"v.blk.0.{layer}.weight"] = (_WIDTH,) if layer.startswith("ln") else (_WIDTH, _WIDTH)
        shapes[f"v.blk.0.{layer}.bias"] = (_WIDTH,)
    return shapes
