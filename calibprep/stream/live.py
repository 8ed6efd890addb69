"""Images straight from a source.

Only decoding shows whether a file is usable, so the source is gone through once to fix the
stream's length. No pixels are kept: each image is decoded again when it is served.
"""

import weakref
from contextlib import ExitStack
from typing import Any

from calibprep.formats.header import Array
from calibprep.pipeline.loading import Loader
from calibprep.pipeline.options import Options
from calibprep.pipeline.picking import Picker, Progress
from calibprep.problems import DataError, warning
from calibprep.recipes.description import doubts
from calibprep.recipes.recipe import Recipe
from calibprep.recipes.values import dtype_of, to_tensor
from calibprep.sources import open_sources
from calibprep.stream.images import Images
from calibprep.threads import thread_pool
from calibprep.wording import counted, some


def live_images(given: Any, recipe: Recipe, options: Options, progress: Progress | None) -> Images:
    source = open_sources(given, options.narrowing)
    loader = Loader(source, recipe, options)
    with ExitStack() as on_failure, thread_pool(options.workers) as pool:
        on_failure.enter_context(source.resources)
        picker = Picker(loader)
        picked = [(loaded.name, loaded.source_hash) for loaded in picker.pick(pool, progress)]
        del picked[picker.finish() :]
        on_failure.pop_all()
    weakref.finalize(loader, source.resources.close)

    def fill(index: int, out: Array) -> None:
        name, source_hash = picked[index]
        loaded = loader.load(name)
        if loaded.source_hash != source_hash:
            message = "has changed since the stream was opened"
            raise DataError("checksum-mismatch", name, message, "Open the stream again.")
        to_tensor(recipe, loaded.fitted.canvas(recipe), out)

    warnings = doubts(recipe) + picker.warnings
    if skipped := picker.skipped:
        named = some([f"{problem.file} ({problem.code})" for problem in skipped])
        message = f"skipped {counted(len(skipped), 'file')}: {named}"
        warnings.append(warning("skipped", "", message, "The stream's `skipped` has the reasons."))
    return Images(
        fill,
        checksums=[source_hash for _, source_hash in picked],
        conversion=repr(recipe),
        shape=recipe.shape,
        dtype=dtype_of(recipe),
        recipe=recipe,
        batch_size=options.batch_size,
        skipped=skipped,
        warnings=warnings,
        workers=options.workers,
        most_in_flight=loader.most_in_flight,
    )
