"""Fuzzes one reader with atheris. Anything but a CalibprepError stops it.

python scripts/fuzz.py ppm|npy|batch|pb|list|manifest|cache SECONDS
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/helpers"))
with atheris.instrument_imports(include=["calibprep"]):
    from readers import READERS, exercise

    import calibprep.stream
    import calibprep.validation
    from calibprep.sets.manifest import _fingerprint
    from calibprep.tensorrt.cache import is_cache
    from calibprep.tensorrt.cache_checks import validate_cache

SOUND_CACHE = b"TRT-8502-EntropyCalibration2\nimages: 3c010a14\nonnx::Mul_1: 3d000000\nzero: 0\n"
LETTERBOX = calibprep.Recipe.preset("ultralytics")


def exercise_cache(data, file):
    """Whatever is wrong with a cache is a problem in the result, so nothing may be raised."""
    file.write_bytes(data)
    is_cache(file)
    validate_cache(file, tensorrt="10.3.0", recipe=LETTERBOX)


def resealed(data):
    """A changed manifest with a right fingerprint, to reach the checks behind that one."""
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        content = json.loads(data)
        content.pop("fingerprint", None)
        return json.dumps({**content, "fingerprint": _fingerprint(content)}).encode()
    return data


def feed(data):
    if reader == "cache":
        exercise_cache(data, target)
    else:
        exercise(reader, resealed(data) if reader == "manifest" else data, target)


reader, seconds = sys.argv[1:]
with tempfile.TemporaryDirectory() as temporary:
    corpus, target = Path(temporary, "corpus"), Path(temporary, "target")
    corpus.mkdir()
    (corpus / "sound").write_bytes(SOUND_CACHE if reader == "cache" else READERS[reader][2])
    options = [sys.argv[0], str(corpus), f"-max_total_time={seconds}", "-timeout=3"]
    atheris.Setup(options, feed)
    atheris.Fuzz()
