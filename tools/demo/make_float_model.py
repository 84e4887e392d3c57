"""Takes the quantizers out of the demo model: python tools/demo/make_float_model.py"""

from pathlib import Path

import lowbit

HERE = Path(__file__).parent


@lowbit.rule("dequantize", exactness="lossy")
def drop_quantizer(node: lowbit.Node) -> lowbit.Patch | None:
    grid = node.output.dequantized
    if grid is None or grid.codes.producer.op != "quantize":
        return None
    x = grid.codes.producer.input()
    patch = lowbit.Patch(node)
    # ONNX Runtime removed each Relu before a quantizer whose codes start at 0.
    had_relu = grid.zero == 0 and x.producer.op in ("convolution", "add")
    patch.replace(node.output, patch.add("relu", x) if had_relu else x)
    return patch


if __name__ == "__main__":
    model = lowbit.rewrite(HERE / "fashion_cnn.onnx", [drop_quantizer]).model
    lowbit.save(lowbit.fold(model, expand=True), HERE / "fashion_cnn_float.onnx")
