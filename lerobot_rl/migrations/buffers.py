"""A buffer of version 1 is read as it is, and becomes version 2 when it is first written to or labelled."""

from pathlib import Path

from lerobot_rl import durable


def upgrade_buffer(root: Path) -> None:
    """Version 2 only adds to it: a copy of the schema, and a setting for frames. The caller holds the labels' lock."""
    manifest = durable.read_json(root / "buffer.json")
    if manifest["version"] >= 2:
        return
    if (root / "schema.json").exists():
        durable.write_json(root / "schema_copy.json", durable.read_json(root / "schema.json"))
    durable.write_json(root / "buffer.json", manifest | {"version": 2, "frames": None})
