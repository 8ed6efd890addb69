"""For each tool, the lines that hand a set to it. A line that starts with # is a remark."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from calibprep.problems.wording import dimensions
from calibprep.system.shell import shell_path, shell_word
from calibprep.targets.handover import Handover, ToolInput
from calibprep.targets.tensorrt import by_input, int8_lines, preprocessing_lines, shapes_value

Lines = Iterator[str]


class ToolResult(NamedTuple):
    """What a tool makes, as `compare` takes it. {stem} is the model's name without its suffix."""

    argument: str
    remark: str = ""
    values: str = "--preset NAME"  # the options for a set of pixels


SAVED_OUTPUTS = ToolResult("OUTPUTS", "save its outputs for this set's samples in a folder, and")


def run_by(runtime: str) -> ToolResult:
    return ToolResult("FILE.py:FUNCTION", f"write a function that runs it in {runtime}, and")


def comparison(given: Handover, result: ToolResult) -> Lines:
    candidate = result.argument.format(stem=Path(given.model or "MODEL").stem)
    words = ["calibprep compare", _model(given), shell_word(candidate), shell_path(given.folder)]
    if given.recipe and not given.recipe.dtype:
        words.append(result.values)
    yield " ".join(filter(None, ["# To see what INT8 has lost,", result.remark, "run:"]))
    yield " ".join(words)


def tensorrt(given: Handover) -> Lines:
    model, folder = _model(given), shell_path(given.folder)
    yield "# For TensorRT 8 to 10. VERSION is the one that builds the engine, such as 8.5.2:"
    yield f"calibprep calibrate {model} {folder} -o model.cache --tensorrt VERSION"
    yield "# For TensorRT 11, which reads no cache:"
    yield f"calibprep quantize {model} {folder} -o int8.onnx --for tensorrt"


def tensorrt_ppm(given: Handover) -> Lines:
    yield f"./sample_uff_ssd --int8 --datadir={shell_path(given.folder)} --datadir=SAMPLE_DATA"
    yield "# The sample computes 2/255 * pixel - 1 itself."


def tensorrt_batch(given: Handover) -> Lines:
    counts = f"{given.batch_size}, {given.file_count}"
    yield f'BatchStream stream({counts}, "batch_calibration", {{{_quoted(given.folder)}}});'


def trtexec(given: Handover) -> Lines:
    files = by_input({one.name: str(one.first_file) for one in given.inputs})
    command = f"trtexec --onnx={_model(given)} --loadInputs={shell_word(files)}"
    # It refuses --shapes for a model of fixed shape.
    stated = {one.name: one.shape for one in given.inputs if one.is_dynamic or not given.model}
    shapes = shell_word(shapes_value(stated))
    yield f"{command} --shapes={shapes}" if given.model and stated else command
    if not given.model:
        yield f"# If the model's shape is dynamic, add --shapes={shapes}"
    yield "# These files are for inference. To calibrate on your images, build --for tensorrt."


def onnx_test_data(given: Handover) -> Lines:
    for one in given.inputs:
        yield f"onnx.numpy_helper.to_array(onnx.load_tensor({str(one.first_file)!r}))"
    yield "# Copy the test_data_set_* folders beside the sample's model."


def modelopt(given: Handover) -> Lines:
    shapes = _commas(f"{one.name}:{dimensions(one.shape)}" for one in given.inputs)
    yield (
        f"python -m modelopt.onnx.quantization --onnx_path {_model(given)} --quantize_mode int8 "
        f"--calibration_data_path {shell_path(given.inputs[0].first_file)} "
        f"--calibration_shapes {shell_word(shapes)} --output_path int8.onnx"
    )


def deepstream_yolo(given: Handover) -> Lines:
    yield "# Build its library with the calibrator, and with CUDA_VER set as its README says:"
    yield "make -C nvdsinfer_custom_impl_Yolo clean"
    yield "make -C nvdsinfer_custom_impl_Yolo OPENCV=1"
    yield (
        f"export INT8_CALIB_IMG_PATH={shell_path(given.list_file)} "
        f"INT8_CALIB_BATCH_SIZE={given.batch_size}"
    )
    yield "# In the nvinfer config:"
    yield from int8_lines("calib.table")
    yield from preprocessing_lines(given.pixels, given.recipe)
    yield "# Delete any old calib.table and model-engine-file, or this set is never read."


def onnx2tf(given: Handover) -> Lines:
    words = [f"onnx2tf -i {_model(given)} -oiqt"]
    for one in given.inputs:
        words += ["-cind", _onnx2tf_name(one), shell_path(one.first_file)]
        words += [_onnx2tf_constant(one, "0"), _onnx2tf_constant(one, "1")]
    # Unless told to keep it, onnx2tf moves the second axis of every input to the end.
    if kept := [one for one in given.inputs if len(one.shape) > 2 and not one.is_reordered]:
        words += ["-kat", *map(_onnx2tf_name, kept)]
    if dynamic := [one for one in given.inputs if one.is_dynamic]:
        words += ["-ois", *(shell_word(f"{one.name}:{_commas(one.shape)}") for one in dynamic)]
    yield " ".join(words)
    yield "# The set is normalised already, so this gives a mean of 0 and a std of 1."
    if not given.model:
        yield "# Build with --model to fit this command to the input's name, layout and shape."


def _onnx2tf_name(one: ToolInput) -> str:
    """It renames the inputs before it reads -cind and -kat."""
    return shell_word(re.sub("^/", "wa/", one.name.replace(":", "__")))


def _onnx2tf_constant(one: ToolInput, number: str) -> str:
    channel_count = one.shape[1] if one.is_reordered else one.shape[-1]
    is_image = len(one.shape) == 4 and channel_count <= 4
    return shell_word(f"[[[[{_commas([number] * channel_count)}]]]]" if is_image else number)


def hailo(given: Handover) -> Lines:
    mean, std = _commas(given.pixels.mean), _commas(given.pixels.std)
    data = shell_path(given.inputs[0].first_file)
    yield "# In MODEL.alls. Without calibset_size, the ranges come from only 64 images:"
    yield f"normalization1 = normalization([{mean}], [{std}])"
    yield f"model_optimization_config(calibration, calibset_size={given.sample_count})"
    yield "# Then:"
    yield f"hailo optimize MODEL.har --calib-set-path {data} --model-script MODEL.alls"


def rknn(given: Handover) -> Lines:
    images = [one.pixels for one in given.inputs]
    settings = "target_platform='rk3588'"
    if any(images):  # an empty list leaves an input as it is
        means = _commas(f"[{_commas(image.mean if image else [])}]" for image in images)
        stds = _commas(f"[{_commas(image.std if image else [])}]" for image in images)
        swaps = [bool(image and image.channels == "bgr") for image in images]
        settings = (
            f"mean_values=[{means}], std_values=[{stds}], "
            f"quant_img_RGB2BGR={swaps if len(swaps) > 1 else swaps[0]}, {settings}"
        )
    yield f"rknn.config({settings})"
    yield f"rknn.build(do_quantization=True, dataset={str(given.list_file)!r})"
    if not any(images):
        yield "# The set is normalised already. Set no mean or std, and normalise on the board."
    if len(images) > 1 and not given.model:
        order = ", ".join(repr(one.name) for one in given.inputs)
        yield f"# The model's inputs must be in this order: {order}. --model sees to that."
    if given.model and any(image and image.layout == "nhwc" for image in images):
        yield "# RKNN takes an ONNX input's second axis for the channels: export the model as NCHW."


def qnn(given: Handover) -> Lines:
    words = [f"qnn-onnx-converter --input_network {_model(given)}"]
    words += ["--input_list", shell_path(given.list_file)]
    for one in given.inputs:
        if one.is_dynamic:
            words += ["--input_dim", shell_word(one.name), _commas(one.shape)]
        if one.layout == "nhwc":  # otherwise it takes an ONNX input for NCHW
            words += ["--input_layout", shell_word(one.name), "NHWC"]
    yield " ".join(words)
    yield "# For qairt-converter, which keeps the model's layout, build --for qairt."


def qairt(given: Handover) -> Lines:
    yield f"qairt-quantizer --input_dlc MODEL.dlc --input_list {shell_path(given.list_file)}"
    yield "# For qnn-onnx-converter, which moves the channels last, build --for qnn."


def ncnn(given: Handover) -> Lines:
    pixels = given.pixels
    mean, norm = _commas(pixels.mean), _commas(pixels.norm)
    shape = _commas([pixels.width, pixels.height, pixels.channel_count])
    settings = " ".join(map(shell_word, [f"mean=[{mean}]", f"norm=[{norm}]", f"shape=[{shape}]"]))
    yield (
        f"ncnn2table MODEL.param MODEL.bin {shell_path(given.list_file)} MODEL.table "
        f"{settings} pixel={pixels.channels.upper()} method=kl"
    )


def mnn(given: Handover) -> Lines:
    pixels = given.pixels
    mean, norm = _commas(pixels.mean), _commas(pixels.norm)
    # Some versions add a file's name to the path as it is, so the path ends in a slash.
    images = _quoted(f"{given.inputs[0].first_file.parent}/")
    yield "# In config.json:"
    yield f'{{"path": {images}, "used_image_num": {given.sample_count},'
    yield f' "format": "{pixels.channels.upper()}", "mean": [{mean}], "normal": [{norm}],'
    yield f' "width": {pixels.width}, "height": {pixels.height},'
    yield ' "feature_quantize_method": "KL", "weight_quantize_method": "MAX_ABS"}'
    yield "# Then:"
    yield "quantized.out MODEL.mnn int8.mnn config.json"


def tpu_mlir(given: Handover) -> Lines:
    pixels = given.pixels
    mean, norm = _commas(pixels.mean), _commas(pixels.norm)
    shape = shell_word(f"[[{_commas(given.inputs[0].shape)}]]")
    yield (
        f"model_transform --model_name model --model_def {_model(given)} --input_shapes {shape} "
        f"--mean={shell_word(mean)} --scale={shell_word(norm)} --pixel_format {pixels.channels} "
        f"--channel_format {pixels.layout} --mlir model.mlir"
    )
    yield (
        f"run_calibration model.mlir --dataset {shell_path(given.folder)} "
        f"--input_num {given.sample_count} -o model.table"
    )
    yield (
        "model_deploy --mlir model.mlir --quantize INT8 --calibration_table model.table "
        "--processor bm1684x --model model.bmodel"
    )
    if "," in str(given.folder):
        yield "# Move the set first: run_calibration splits its path at the comma."


def pulsar2(given: Handover) -> Lines:
    pixels, first = given.pixels, given.inputs[0]
    mean, std = _commas(pixels.mean), _commas(pixels.std)
    channels, layout = pixels.channels.upper(), pixels.layout.upper()
    archive = _quoted(first.first_file)
    yield "# In config.json. Without calibration_size, only 32 images are used:"
    yield '{"quant": {"input_configs": [{"tensor_name": "DEFAULT",'
    yield f'   "calibration_dataset": {archive}, "calibration_size": {given.sample_count},'
    yield f'   "calibration_mean": [{mean}], "calibration_std": [{std}]}}]}},'
    yield ' "input_processors": [{"tensor_name": "DEFAULT",'
    yield f'   "tensor_format": "{channels}", "tensor_layout": "{layout}",'
    yield f'   "src_format": "{channels}", "src_layout": "NHWC", "src_dtype": "U8"}}]}}'
    yield "# Then:"
    words = [f"pulsar2 build --target_hardware AX650 --input {_model(given)}"]
    if first.is_dynamic:
        words += ["--input_shapes", shell_word(f"{first.name}:{dimensions(first.shape)}")]
    yield " ".join([*words, "--output_dir compiled --config config.json"])


def d_robotics(given: Handover) -> Lines:
    pixels, first = given.pixels, given.inputs[0]
    yield "# In config.yaml, in the working folder:"
    yield "model_parameters:"
    yield f"  onnx_model: {_quoted(given.model or 'MODEL.onnx')}"
    yield "  march: bayes-e  # the RDK X5"
    yield "  output_model_file_prefix: model"
    yield "input_parameters:"
    yield f"  input_shape: {dimensions(first.shape)}"
    yield f"  input_type_train: {pixels.channels}"
    yield f"  input_layout_train: {pixels.layout.upper()}"
    # NV12 has one colour for each 2x2 pixels, so its sides must be even.
    if pixels.channels != "gray" and pixels.width % 2 == pixels.height % 2 == 0:
        yield "  input_type_rt: nv12"
    else:
        yield f"  input_type_rt: {pixels.channels}"
        yield f"  input_layout_rt: {pixels.layout.upper()}"
    yield "  norm_type: data_mean_and_scale"
    yield f"  mean_value: {_quoted(' '.join(pixels.mean))}"
    yield f"  scale_value: {_quoted(' '.join(pixels.norm))}"
    yield "calibration_parameters:"
    yield f"  cal_data_dir: {_quoted(first.first_file.parent)}"
    yield "  cal_data_type: float32"
    yield "compiler_parameters:"
    yield "  compile_mode: latency"
    yield "# Then:"
    yield "hb_mapper makertbin --config config.yaml --model-type onnx"


def _model(given: Handover) -> str:
    return shell_path(given.model or "MODEL.onnx")


def _commas(parts: Iterable[object]) -> str:
    return ",".join(map(str, parts))


def _quoted(text: str | os.PathLike[str]) -> str:
    """A string of JSON, YAML or C++."""
    return json.dumps(os.fspath(text), ensure_ascii=False)
