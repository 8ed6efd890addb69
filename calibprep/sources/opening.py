"""Opens whatever the user gave as a source. Each kind is one module, and one branch here."""

import fnmatch
import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from calibprep.problems import DataError, Problem, StrPath, UsageError, reading, warning
from calibprep.sources.datasets.folders import CONVERT_HINT, KINDS_HINT, open_plain, with_labels
from calibprep.sources.guessing import layout
from calibprep.sources.guessing.layout import (
    find_index,
    folders_with_annotations,
    split_of_annotations,
)
from calibprep.sources.source import Exclusion, Narrowing, Source, combine
from calibprep.sources.storage import remote
from calibprep.sources.storage.spool import Scratch
from calibprep.sources.storage.tree import (
    DISK,
    FileKind,
    ListedTree,
    Listing,
    Tree,
    check_allowed,
    holds_our_data,
    holds_our_set,
    images_in,
    kind_by_content,
    kind_by_name,
    real_folders,
    source_in,
)
from calibprep.system.files import open_part, open_regular

_PATTERNS = "A pattern needs a *, and matches the files of one folder, as in 'photos/*.jpg'."
_MODEL_SUFFIXES = ".onnx .tflite .engine .plan .pt .pth .safetensors .rknn .hef .dlc".split()
_BOXES = (
    "Boxes come from COCO annotations, or from YOLO label files beside the images or in labels/."
)


def open_all(given: list[Any], narrowing: Narrowing) -> Source:
    if narrowing.needs_boxes:
        narrowing = narrowing._replace(needs_classes=True)
    with ExitStack() as resources:
        opener = _SourceOpener(narrowing, resources)
        labelled = [(_label(each), opener.open(each)) for each in given]
        if not labelled:
            raise UsageError("no source was given", KINDS_HINT)
        source = combine(labelled)
        if len(labelled) > 1:  # a pattern may start with a source's label
            source = opener.exclusion.applied(source)
        source = source.noting(*opener.exclusion.warnings())
        return replace(source, resources=resources.pop_all())


class _SourceOpener:
    def __init__(self, narrowing: Narrowing, resources: ExitStack) -> None:
        self._narrowing, self._resources = narrowing, resources
        self.exclusion = Exclusion(narrowing.exclude)

    def open(self, given: Any) -> Source:
        if isinstance(getattr(given, "dataset", None), dict):
            source, shown = self._open_coco(DISK, given.dataset), "the COCO object"
        elif isinstance(given, str | os.PathLike):
            shown = _label(given) if remote.is_url(given) else os.fspath(given)
            source = self._open_url(given) if remote.is_url(given) else self._open_path(given)
        else:
            raise UsageError(f"a source is a {type(given).__name__}, expected a path", KINDS_HINT)
        if not source.names:
            raise DataError("no-images", shown, "holds no images", KINDS_HINT)
        if not (source := self.exclusion.applied(source)).names:
            message = "has no images left after --exclude"
            raise DataError("no-images", shown, message, "Use a narrower pattern.")
        if self._narrowing.needs_boxes and source.boxes is None:
            raise UsageError("has no boxes", _BOXES, shown)
        return _noting_set(source) if any(map(holds_our_data, source.folders)) else source

    def _open_url(self, url: Any) -> Source:
        kind, path = kind_by_name(remote.last_part(url)), Path(remote.local_name(url))
        if kind == "video":
            scratch = Scratch(self._resources)
            size = remote.download(url, scratch)
            return self._open_video(Source([path.name], lambda _: scratch.open(0, size)), path)
        if kind == "notes":
            hint = "Give the URL of the data set's folder, or fetch this file and add --images URL."
            raise UsageError("is an annotation file on a server", hint, remote.last_part(url))
        tree = self._packed(url)
        return self._open_root(tree, Path(tree.root))

    def _open_path(self, given: StrPath) -> Source:
        path = Path(given)
        if _is_pattern(path):
            return self._open_plain(DISK, path.parent, _matching(path), shown=path)
        if not (os.fspath(given) and os.path.exists(path)):
            check_allowed(path)
            hint = _PATTERNS if {"*", "?"} & set(str(path)) else KINDS_HINT
            raise UsageError("no such file or folder", hint, given)
        if os.path.isdir(path):
            return self._open_root(DISK, path)
        if path.suffix.lower() in _MODEL_SUFFIXES:
            hint = (
                "Give the photos here. To judge several INT8 models, run `compare` once for each."
            )
            raise UsageError("is a model, where photos or a set are expected", hint, path)
        kind = _kind_of_given(path)
        if kind == "unread":
            message = "is a picture in a format that is not read"
            raise DataError("not-an-image", path, message, "Convert it to PNG or TIFF.")
        if kind == "archive":
            tree = self._packed(path)
            source = self._open_root(tree, Path(tree.root))
        elif kind == "video":
            source = self._open_video(source_in(DISK, path.parent, [path.name]), path)
        elif kind == "image":
            listing = Listing()
            listing.files["image"].append(path.name)
            source = self._open_plain(DISK, path.parent, listing, shown=path)
        else:
            return self._open_index(DISK, path)
        return replace(source, folders=source.folders | real_folders([os.path.abspath(path)]))

    def _open_root(self, tree: Tree, root: Path) -> Source:
        """Opens a folder, by its annotations if they lie at its top or cover all of its images."""
        narrowing = self._narrowing
        index, notes = find_index(tree, root, narrowing)
        if index:
            return _noting_first(self._open_index(tree, index), notes)
        listing = tree.listing(root)
        for folder, holds_all in folders_with_annotations(listing):
            wanted = narrowing if holds_all else Narrowing()
            index, notes = find_index(tree, root / folder, wanted)
            if index and holds_all:
                return _noting_first(self._open_index(tree, index), notes)
            if index:
                message = "is not used, because it covers only some of the source's images"
                hint = "To use it, give this file as the source. Unpack any archive first."
                name = index.relative_to(root).as_posix()
                listing.warnings.append(warning("annotations-unused", name, message, hint))
                break
        source = self._open_plain(tree, root, listing, shown=root)
        return _noting_set(source) if not tree.is_local and holds_our_set(tree, root) else source

    def _open_index(self, tree: Tree, path: Path) -> Source:
        """Opens a file that names images: a COCO file, a data.yaml or a list."""
        narrowing, suffix = self._narrowing, path.suffix.lower()
        if path.name == "manifest.json" and holds_our_set(tree, path.parent):
            raise UsageError(
                "is the manifest of a built set, where photos are expected", CONVERT_HINT, path
            )
        if suffix == ".json":
            if narrowing.split:
                layout.choose_split([split_of_annotations(path)], narrowing.split)
            return self._open_coco(tree, path)
        self._refuse_licenses(path)
        if suffix in (".yaml", ".yml", ".data"):
            from calibprep.sources.datasets.yolo import open_yolo

            return open_yolo(tree, path, narrowing)
        from calibprep.sources.datasets.lists import open_list

        roots_given = [Path(narrowing.images)] if narrowing.images else []
        listed, root = open_list(tree, path, roots_given, narrowing.wants_truth)
        source = layout.one_split(listed, narrowing.split) if narrowing.split else listed
        return with_labels(source, tree, root, narrowing, listed.names)

    def _open_plain(self, tree: Tree, root: Path, listing: Listing, shown: Path) -> Source:
        self._refuse_options_for_annotations(shown)
        return open_plain(
            tree, root, listing, shown, self._narrowing, self.exclusion, self._resources
        )

    def _open_video(self, file: Source, shown: Path) -> Source:
        from calibprep.sources.storage.video import open_videos

        self._refuse_options_for_annotations(shown)
        return layout.one_split(open_videos(file, self._resources), self._narrowing.split)

    def _open_coco(self, tree: Tree, given: Path | dict[str, Any]) -> Source:
        from calibprep.sources.datasets import coco

        images, place = None, self._narrowing.images
        if place and os.path.isdir(place):
            images = coco.confined_folder(DISK, Path(place))
        elif place and not remote.is_url(place) and _is_pattern(Path(place)):
            images = images_in(DISK, Path(place).parent, _matching(Path(place)))
        elif place:
            is_archive = os.path.isfile(place) and _kind_of_given(Path(place)) == "archive"
            if not is_archive and not remote.is_url(place):
                check_allowed(place)
                message = "was given as --images, but is not a folder, an archive or a URL"
                raise UsageError(message, "Check the path.", place)
            packed = self._packed(place)
            images = images_in(packed, packed.root, packed.listing(packed.root))
            images.folders = real_folders([os.path.abspath(place)] if is_archive else [])
        return coco.open_coco(tree, given, images, self._narrowing)

    def _packed(self, place: Any) -> ListedTree:
        """Opens an archive, here or on a server, or a server's folder."""
        from calibprep.sources.storage.archives import open_archive

        if not remote.is_url(place):
            with reading(place):
                file, size = open_regular(place)
            window = partial(open_part, self._resources.enter_context(file).fileno())
            return open_archive(os.path.abspath(place), window, size, self._resources)
        if kind_by_name(remote.last_part(place)) != "archive":
            return remote.open_remote(place)
        scratch = Scratch(self._resources)
        size = remote.download(place, scratch)
        return open_archive(remote.local_name(place), scratch.open, size, self._resources)

    def _refuse_options_for_annotations(self, shown: Path) -> None:
        self._refuse_licenses(shown)
        if self._narrowing.images:
            message = "has no annotations, so --images does not apply"
            raise UsageError(message, "Give the annotation file as the source.", shown)

    def _refuse_licenses(self, shown: Path) -> None:
        if self._narrowing.licenses:
            message = "is not a COCO data set, so its images have no license ids"
            raise UsageError(message, "Leave out --license.", shown)


def _kind_of_given(path: Path) -> FileKind | None:
    """Tells the kind of a file that the user names, by its content first."""
    by_name = kind_by_name(path.name)
    if by_name in ("unread", "archive"):
        return by_name
    with reading(path), open_regular(path)[0] as stream:
        if by_name != "notes" and (by_content := kind_by_content(stream)):
            return by_content
        stream.seek(0)
        head = stream.read(512)
    return "archive" if head.startswith(b"PK\3\4") or head[257:262] == b"ustar" else by_name


def _is_pattern(path: Path) -> bool:
    """Whether a path is a quoted pattern, such as photos/*.jpg."""
    return "*" in path.name and os.path.isdir(path.parent) and not os.path.lexists(path)


def _matching(pattern: Path) -> Listing:
    folder, listing = os.path.abspath(pattern.parent), Listing()
    for kind, names in DISK.listing(folder).files.items():
        listing.files[kind] = fnmatch.filter([n for n in names if "/" not in n], pattern.name)
    used = [*listing.files["image"], *listing.files["video"]]
    listing.real_folders = real_folders(os.path.join(folder, name) for name in used)
    return listing


def _noting_first(source: Source, notes: list[Problem]) -> Source:
    return replace(source, warnings=[*notes, *source.warnings])


def _noting_set(source: Source) -> Source:
    message = "these images come from a built set, so they are resized a second time"
    return source.noting(warning("set-as-source", "", message, CONVERT_HINT))


def _label(given: Any) -> str:
    if not isinstance(given, str | os.PathLike):
        return "coco"
    if remote.is_url(given):
        return remote.last_part(str(given))
    return os.path.basename(os.path.abspath(given))
