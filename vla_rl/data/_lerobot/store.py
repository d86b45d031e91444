"""The files of a LeRobot data set, in a folder or on the Hugging Face hub."""

from pathlib import Path, PurePosixPath

from vla_rl._support.console import say
from vla_rl._support.errors import Unusable, UserError
from vla_rl.data._recording import check_downloaded


class Store:
    """A data set in a folder. Names are relative to it, and may not lead out of it."""

    def __init__(self, root: Path) -> None:
        self.name = str(root)
        self._root = root

    def has(self, name: str) -> bool:
        """Return whether the data set has this file."""
        return (self._root / self._inside(name)).is_file()

    def glob(self, pattern: str) -> list[str]:
        """Return the names that match `pattern`, in order."""
        paths = (path for path in self._root.glob(pattern) if not path.name.startswith("."))
        return sorted(path.relative_to(self._root).as_posix() for path in paths)

    def fetch(self, name: str) -> Path:
        """Return where this file can be read."""
        if not self.has(name):
            raise Unusable(f"{name} is missing. Copy the data set again.")
        check_downloaded(self._root / name)
        return self._root / name

    def _inside(self, name: str) -> str:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:  # links stay allowed: the hub's cache has them
            raise Unusable(f"The path {name} leads out of the data set.")
        return name


class HubStore(Store):
    """A data set on the hub. Each file goes into the hub's cache when it is first needed, all from one revision."""

    def __init__(self, repository: str) -> None:
        import huggingface_hub

        self.name = repository
        try:
            self._root = self._download("meta/info.json", None).parents[1]
        except Unusable as error:
            raise UserError(f"{repository} is neither a folder nor a LeRobot data set in reach. {error}") from None
        self._revision = self._root.name  # the cache names a snapshot's folder after its commit
        try:
            self._names = set(huggingface_hub.list_repo_files(repository, repo_type="dataset", revision=self._revision))
        except Exception:  # offline: what earlier runs fetched is still there
            say(f"Warning: the hub did not list {repository}, so only files fetched earlier are used.")
            self._names = set(super().glob("**/*.*"))

    def has(self, name: str) -> bool:
        """Return whether the hub lists this file."""
        return self._inside(name) in self._names

    def glob(self, pattern: str) -> list[str]:
        """Return the listed names that match `pattern`, in order."""
        return sorted(name for name in self._names if PurePosixPath("/", name).match(f"/{pattern}"))

    def fetch(self, name: str) -> Path:
        """Return where this file can be read, after downloading it if need be."""
        path = self._root / self._inside(name)
        return path if path.is_file() else self._download(name, self._revision)

    def _download(self, name: str, revision: str | None) -> Path:
        import huggingface_hub

        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, repo_type="dataset", revision=revision))
        except Exception as error:  # which ones depends on the HTTP library of the hub client's version
            cause = f"The hub did not give {name} ({type(error).__name__})."
            raise Unusable(f"{cause} Check the name, the network, the disk and HF_TOKEN.") from None
