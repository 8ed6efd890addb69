"""A stream in the shape that each quantizer wants. No framework is imported until it is needed.

`extra` holds constant arrays for a model's other inputs. A uint8 stream is refused, as most tools
accept it for a float input without a word; say `uint8_input=True` if the model takes uint8.
"""

from calibprep.feeders.readers import feed_dicts, onnxruntime_reader, representative_dataset
from calibprep.tensorrt.calibrator import tensorrt_calibrator

__all__ = ["feed_dicts", "onnxruntime_reader", "representative_dataset", "tensorrt_calibrator"]
