"""Comparison of a stage's dependencies with the digests that `dvc.lock` records for them."""

from functools import cache
from pathlib import Path

from avgaze.artifacts.dvc_files import compute_directory_md5
from avgaze.core.workspace import PACKAGE_DIRECTORY, Workspace
from avgaze.lineage.relative_paths import RAW_PREFIX
from avgaze.pipeline.code_packages import is_code_path
from avgaze.verification.dvc_lock import CODE_PREFIX, DvcLock, list_files_recursively
from avgaze.verification.hash_pool import compute_file_digest


class DependencyCheck:
    """Detects changed dependencies. Results are cached, because stages share most of their code."""

    def __init__(self, workspace: Workspace, lock: DvcLock) -> None:
        self.workspace, self.lock = workspace, lock
        self.is_changed = cache(self._is_changed)
        self._compute_md5 = cache(lambda dep: compute_file_digest(self._resolve_path(dep), "md5"))

    def is_code(self, dep: str, md5: str) -> bool:
        """Return whether `dep` is a `.py` file or a package directory, even if it was removed."""
        is_linked_directory = dep.startswith(CODE_PREFIX) and md5.endswith(".dir")
        return is_linked_directory or is_code_path(self._resolve_path(dep))

    def _is_changed(self, dep: str, md5: str, file_count: int) -> bool:
        """Return whether `dep` differs from its locked `md5` and, if a directory, `file_count`."""
        if dep in self.lock.outs:
            return self.lock.outs[dep] != md5
        path = self._resolve_path(dep)
        if path.is_dir():
            # Bytecode is usually all that DVC ignores, and importing DVC to be sure is slow.
            names = [name for name in list_files_recursively(path) if "__pycache__/" not in name]
            if not self._is_directory_changed(dep, md5, file_count, names):
                return False
            watched_names = self.lock.list_watched_files(path)
            return self._is_directory_changed(dep, md5, file_count, watched_names)
        if dep.startswith(RAW_PREFIX) or path == self.workspace.settings_check_path:
            return False
        if not path.exists():  # A user's local file, such as weights, is absent from a clone.
            return self.is_code(dep, md5) or dep.endswith(".yaml")
        return self._compute_md5(dep) != md5

    def _is_directory_changed(self, dep: str, md5: str, file_count: int, names: list[str]) -> bool:
        if dep.startswith(RAW_PREFIX):  # SourceCheck hashes the files, but misses new ones.
            return len(names) > file_count
        md5_by_name = {name: self._compute_md5(f"{dep}/{name}") for name in names}
        return compute_directory_md5(md5_by_name) != md5

    def _resolve_path(self, dep: str) -> Path:
        """Return the path of `dep`. Code resolves to the installed package, not to its link."""
        if dep.startswith(CODE_PREFIX):
            return PACKAGE_DIRECTORY / dep.removeprefix(CODE_PREFIX)
        return self.workspace.root / dep
