"""Writes models into a folder in the layout of Ollama's store."""

import hashlib
import json


def add_to_store(root, name, place="registry.ollama.ai/library", **layers):
    """Each layer is bytes, text or JSON, by the end of its media type. Returns the manifest."""
    (root / "blobs").mkdir(parents=True, exist_ok=True)
    listed = []
    for kind, value in layers.items():
        text = json.dumps(value) if isinstance(value, dict | list) else value
        data = text.encode() if isinstance(text, str) else text
        digest = hashlib.sha256(data).hexdigest()
        (root / "blobs" / f"sha256-{digest}").write_bytes(data)
        kind = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": kind, "digest": f"sha256:{digest}", "size": len(data)})
    model, _, tag = name.partition(":")
    (manifest := root / "manifests" / place / model / (tag or "latest")).parent.mkdir(
        parents=True, exist_ok=True
    )
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest
