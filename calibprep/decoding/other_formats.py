"""Binary Netpbm (P5, P6, P7) and HEIC, which neither simplejpeg nor Pillow decodes for us."""

import io
import re

import numpy as np

from calibprep.decoding.picture import DecodingSettings, Picture
from calibprep.formats.picture_files import MAX_PPM_HEADER_BYTES, Netpbm, parse_netpbm
from calibprep.problems import DataError, warning
from calibprep.system.arrays import Array
from calibprep.system.libraries import install_hint

# Binary Netpbm (P5, P6, P7) at any maxval.


class BinaryNetpbm(Picture):
    kind = "Netpbm"

    def __init__(self, data: bytes, settings: DecodingSettings) -> None:
        self._data = data
        self._header = _pam_header(data) if data.startswith(b"P7") else parse_netpbm(data)
        super().__init__(self._header.width, self._header.height, settings)

    def _decode(self, cover: tuple[int, int] | None) -> Array:
        header, offset = self._header, self._header.offset
        surplus = len(self._data) - offset - header.nbytes
        if not 0 < header.maxval < 65536:
            raise ValueError(f"its maxval is {header.maxval}")
        if surplus < 0:
            raise ValueError(f"it is {-surplus:,} bytes short")
        if header.ends_in_crlf and surplus > 1:
            raise ValueError("it was written in text mode, which changes the pixels")
        if header.ends_in_crlf and surplus == 1:
            offset += 1
            message = "has a CR LF header; the pixels were read from after the LF"
            self.warnings.append(warning("crlf-header", "", message))
        raster = memoryview(self._data)[offset : offset + header.nbytes]
        samples = np.frombuffer(raster, "u1" if header.maxval < 256 else ">u2")
        samples = samples.reshape(header.height, header.width, header.channels)
        if header.channels in (1, 3):
            return self._rgb(self._eight_bits(samples, header.maxval))
        alpha = np.rint(samples[..., -1] * (255 / header.maxval)).clip(0, 255)
        return self._rgb(self._eight_bits(samples[..., :-1], header.maxval), alpha)


def _pam_header(data: bytes) -> Netpbm:
    end = data.find(b"ENDHDR\n", 0, MAX_PPM_HEADER_BYTES)
    fields = dict(re.findall(rb"(?m)^([A-Z]+) +(\d{1,12})$", data[: max(end, 0)]))
    depth, width, height, maxval = (
        int(fields.get(key, 0)) for key in (b"DEPTH", b"WIDTH", b"HEIGHT", b"MAXVAL")
    )
    if not 1 <= depth <= 4:
        raise ValueError("its PAM header has no depth from 1 to 4")
    return Netpbm(depth, width, height, maxval, end + 7)


# HEIC through pillow-heif, without registering it in the host program's Pillow.


class Heif(Picture):
    kind = "HEIC"

    def __init__(self, data: bytes, settings: DecodingSettings) -> None:
        try:
            import pillow_heif
        except ImportError as cause:
            message = "is HEIC, which needs pillow-heif"
            raise DataError("missing-extra", "", message, install_hint("heif")) from cause
        self._file = pillow_heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=False)
        width, height = self._file.size
        super().__init__(width, height, settings)

    def _decode(self, cover: tuple[int, int] | None) -> Array:
        samples = np.atleast_3d(np.asarray(self._file))  # upright, and 8 or 16 bits
        self.height, self.width, channels = samples.shape
        if samples.dtype != np.uint8:
            self.is_deep = True
            samples = (samples >> 8).astype(np.uint8)
        if channels in (1, 3):
            return self._rgb(samples)
        return self._rgb(samples[..., :-1], samples[..., -1])
