"""Tells image formats by their first bytes. Only these are ever opened."""

import re

HEAD_BYTES = 64
MAX_FILE_BYTES = 512 << 20  # a 120-megapixel RGB image takes 360 MB uncompressed

_SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8)"
    rb"|(?P<PNG>\x89PNG\r\n\x1a\n)"
    rb"|(?P<TIFF>II[*+]\0|MM\0[*+])"
    rb"|(?P<WEBP>RIFF....WEBP)"
    rb"|(?P<BMP>BM.{13}\0\0\0)"
    rb"|(?P<GIF>GIF8[79]a)"
    rb"|(?P<AVIF>....ftyp(?:....){0,8}avi[fs])"
    rb"|(?P<HEIF>....ftyp(?:he[iv][cxms]|m[is]f1))"
    rb"|(?P<PPM>P[1-7][\s#])",
    re.DOTALL,
)


def image_format(head: bytes) -> str | None:
    found = _SIGNATURES.match(head)
    return found.lastgroup if found else None
