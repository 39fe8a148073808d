"""The ways in which a disk, a copy or a person spoils a file."""

KINDS = ("missing", "cut", "zeroed", "flipped", "noise")


def damage(path, random, kind=None):
    """Change the file for certain, unless it is empty."""
    data, kind = bytearray(path.read_bytes()), kind or random.choice(KINDS)
    if kind == "missing" or not any(data):
        path.unlink()
        return
    start = random.choice([position for position, byte in enumerate(data) if byte])
    stop = min(start + random.choice([1, 8, 100, len(data)]), len(data))
    if kind == "cut":
        del data[start:]
    elif kind == "zeroed":
        data[start:stop] = bytes(stop - start)
    elif kind == "flipped":
        data[start] ^= 1 << random.integers(8)
    else:
        data[start:stop] = bytes(byte ^ random.integers(1, 256) for byte in data[start:stop])
    path.write_bytes(data)
