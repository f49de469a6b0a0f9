"""Downloading and locating the checkpoint files of published pretrained weights."""

import posixpath
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

from avgaze.config.model import PublishedWeights
from avgaze.core.errors import LINE_BREAK, AvgazeError
from avgaze.core.progress import track_progress
from avgaze.core.redaction import strip_userinfo
from avgaze.core.workspace import Workspace, is_url
from avgaze.filesystem.atomic import create_scratch_directory
from avgaze.filesystem.hashing import hash_json
from avgaze.preprocessing.fetch.download import download_with_retries, fetch_remaining_byte_count
from avgaze.preprocessing.fetch.pins import PinStore
from avgaze.preprocessing.sources.archives import is_archive, open_archive
from avgaze.preprocessing.sources.source import get_shared_directory, list_download_urls

_STAVIS_BUNDLE_URL = "http://cvsp.cs.ntua.gr/research/stavis/data/pretrained_models.tar.gz"
_DEEPNET_URL = (
    "https://imatge.upc.edu/web/sites/default/files/resources/1720/saliency/2016-cvpr/"
    "deep_net_model.caffemodel"
)
# The URL of each checkpoint, and its file name inside an archive.
PUBLISHED_CHECKPOINTS: dict[PublishedWeights, tuple[str, str]] = {
    "kinetics": (_STAVIS_BUNDLE_URL, "resnet-50-kinetics.pth"),
    "soundnet": (_STAVIS_BUNDLE_URL, "soundnet8.pth"),
    "deepnet": (_DEEPNET_URL, "deep_net_model.caffemodel"),
}


@contextmanager
def open_checkpoint_file(
    workspace: Workspace, name: PublishedWeights, location: str | None, *, repin: bool
) -> Iterator[tuple[Path, str]]:
    """Yield the path of the checkpoint `name`, and the name to use for it in messages.

    `location` is a URL or a path, or None for the published URL. A checkpoint inside an archive is
    extracted to a temporary file.
    """
    member = PUBLISHED_CHECKPOINTS[name][1]
    scratch_root = workspace.get_scratch_directory(f"weights-{name}")
    with create_scratch_directory(scratch_root) as scratch_directory:
        if location and not is_url(location):
            path = workspace.root / Path(location).expanduser()
            if not path.is_file():
                fix = f"correct weights.{name} in params.yaml"
                raise AvgazeError(path, f"the {name} checkpoint", "no such file", fix)
        else:
            command = f"avgaze weights {name} --repin"
            pins = PinStore(
                workspace.get_weight_pins_path(name),
                scratch_directory,
                repin_command=command,
                repin=repin,
            )
            path = _download_checkpoint(workspace, name, location, pins)
        if not is_archive(path.name):
            yield path, str(path)
            return
        with open_archive(path, str(path), scratch_directory) as entries:
            for entry in (entry for entry in entries if posixpath.basename(entry.name) == member):
                with entry.open() as content, (scratch_directory / member).open("wb") as file:
                    shutil.copyfileobj(content, file)
        if not (scratch_directory / member).exists():
            fix = f"set weights.{name} in params.yaml to the checkpoint file itself"
            raise AvgazeError(path, f"an archive entry named {member}", "no such entry", fix)
        yield scratch_directory / member, f"{path}/{member}"


def _download_checkpoint(
    workspace: Workspace, name: PublishedWeights, url: str | None, pins: PinStore
) -> Path:
    published_url, member = PUBLISHED_CHECKPOINTS[name]
    file = posixpath.basename(unquote(urlsplit(url or published_url).path)).lstrip(".") or name
    # A custom URL gets a separate directory, and is requested even if AVGAZE_OFFLINE is set.
    file = f"{hash_json(strip_userinfo(url))[:12]}/{file}" if url else file
    urls = [url] if url else list_download_urls(f"weights/{file}", [published_url])
    raw_directory = workspace.get_raw_directory("weights")
    shared_directory = get_shared_directory(workspace, "weights")
    existing_paths = (
        directory / file
        for directory in (shared_directory, raw_directory)
        if directory and (directory / file).is_file()
    )
    path = next(existing_paths, raw_directory / file)
    check_file = partial(
        pins.verify_file,
        file,
        display_path=path,
        is_expected=lambda entry_name: entry_name.endswith(member),
    )
    if not path.exists():
        fix = f"get {published_url} and put it in {raw_directory}/,{LINE_BREAK}"
        fix += f"or set weights.{name} in params.yaml to the path of your file"
        fix = f"correct weights.{name} in params.yaml" if url else fix
        if not urls:
            raise AvgazeError(path, "this file", "no such file, and AVGAZE_OFFLINE is set", fix)
        remaining_bytes = fetch_remaining_byte_count(urls, path)
        with track_progress(f"download {name}", remaining_bytes or 1) as on_progress:
            download_with_retries(
                urls,
                path,
                check_file=check_file,
                fix=fix,
                on_progress=on_progress,
                retry_rejected=pins.repin,
            )
    if file not in pins.verified_digests:
        check_file(path)
    return path
