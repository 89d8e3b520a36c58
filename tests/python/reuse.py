"""Tells from the file system which files a step shares with others."""


def _identity(path):
    # A new file may get the inode of a deleted one.
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def inodes(folder):
    return set(map(_identity, folder.glob("*.safetensors")))


def parts_of(folder):
    return {path.name: _identity(path) for path in folder.glob("*.part[1-9]*.safetensors")}


class Disk:
    """Remembers the files that a run has had."""

    def __init__(self, run):
        self._seen = set(map(_identity, run.glob("*/*.safetensors")))

    def new_bytes(self, folder):
        """Returns the size of a step's files that are no links to earlier ones."""
        listed = (path for path in folder.glob("[!.]*") if path.name != "manifest.json")
        sizes = {_identity(path): path.stat().st_size for path in listed}
        new = sizes.keys() - self._seen
        self._seen |= new
        return sum(map(sizes.get, new))
