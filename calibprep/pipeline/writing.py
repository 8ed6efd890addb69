"""Turns canvases into data files, on the pool's threads."""

import os
from collections import deque
from concurrent.futures import Executor, Future
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from calibprep.files import checksum, file_checksum
from calibprep.formats import FORMATS
from calibprep.formats.header import Array
from calibprep.manifest import File
from calibprep.pipeline.loading import CANVAS_BUDGET
from calibprep.recipes.recipe import Recipe
from calibprep.recipes.values import dtype_of, to_tensor
from calibprep.targets.rules import file_name
from calibprep.targets.table import Target

_MOST_IN_A_TASK = 8


class _DataFile:
    def __init__(self, name: str) -> None:
        self.name = name
        self.digest = xxh3_128()
        self.image_checksums: list[str] = []
        self.last_task: Future[None] | None = None


class Writer:
    """`per_file` is None for one file that grows with every image."""

    def __init__(
        self,
        folder: Path,
        target: Target,
        stored: Recipe,
        per_file: int | None,
        pool: Executor,
        workers: int,
    ) -> None:
        self._folder, self._target, self._stored = folder, target, stored
        self._format, self._per_file, self._pool = FORMATS[target.format], per_file, pool
        fitting = max(1, CANVAS_BUDGET // (stored.width * stored.height * 3))
        self._task_size = min(_MOST_IN_A_TASK, fitting, per_file or fitting)
        self._most_tasks = max(1, min(2 * workers, fitting // self._task_size))
        self._files: list[_DataFile] = []
        self._waiting: list[Array] = []
        self._tasks: deque[Future[None]] = deque()
        self._buffers: list[Array] = []
        self._count = 0

    def add(self, canvas: Array) -> str:
        """Queue one image, and say which file it goes into."""
        if self._starts_a_file():
            self._files.append(_DataFile(file_name(self._target, len(self._files))))
        self._waiting.append(canvas)
        self._count += 1
        if len(self._waiting) == self._task_size or self._starts_a_file():
            self._submit()
        return self._files[-1].name

    def finish(self, count: int) -> tuple[list[File], list[str]]:
        """Keep the first `count` images. Gives the files, and each image's checksum."""
        if self._waiting:
            self._submit()
        for task in self._tasks:
            task.result()
        checksums = [mark for file in self._files for mark in file.image_checksums][:count]
        if self._per_file is None:
            return [self._close_growing_file(count)], checksums
        kept = count // self._per_file
        for file in self._files[kept:]:
            (self._folder / file.name).unlink()
            if "/" in file.name:
                (self._folder / file.name).parent.rmdir()
        return [File(file.name, file.digest.hexdigest()) for file in self._files[:kept]], checksums

    def _starts_a_file(self) -> bool:
        return self._count % self._per_file == 0 if self._per_file else self._count == 0

    def _submit(self) -> None:
        while len(self._tasks) >= self._most_tasks:
            self._tasks.popleft().result()
        file = self._files[-1]
        task = self._pool.submit(self._append, file, self._waiting, file.last_task)
        self._tasks.append(task)
        file.last_task, self._waiting = None if self._starts_a_file() else task, []

    def _append(self, file: _DataFile, canvases: list[Array], before: Future[None] | None) -> None:
        if before:
            before.result()
        path = f"{self._folder}/{file.name}"
        if "/" in file.name:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            buffer = self._buffers.pop()
        except IndexError:
            buffer = np.empty(self._stored.shape, dtype_of(self._stored))
        with open(path, "ab") as stream:
            if not before:
                header = self._header(self._per_file or 0)
                stream.write(header)
                file.digest.update(header)
            for canvas in canvases:
                tensor = to_tensor(self._stored, canvas, buffer)
                file.image_checksums.append(checksum(tensor))
                data = self._format.encode(tensor) if self._format.encode else tensor.data
                stream.write(data)
                file.digest.update(data)
        self._buffers.append(buffer)

    def _header(self, count: int) -> bytes:
        shape = self._stored.shape if self._format.is_picture else (count, *self._stored.shape)
        return self._format.header(shape, dtype_of(self._stored))

    def _close_growing_file(self, count: int) -> File:
        name = self._files[0].name
        with open(self._folder / name, "r+b") as stream:
            stream.write(self._header(count))
            stream.truncate(stream.tell() + count * self._buffers[0].nbytes)
        return File(name, file_checksum(self._folder / name))
